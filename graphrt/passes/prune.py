"""Dead rows: compute only the positions along a named length that something reads.

A classifier reads row 0, so its last layer needs the other rows for keys and values alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graphrt.graph.graph import Graph
from graphrt.graph.sizes import Dim, Size
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import along, replaced
from graphrt.ops.views import View
from graphrt.passes.rewrite import Rebuilt, rewrite


class Window(NamedTuple):
    axis: int
    start: Dim
    size: Dim

    def cut(self, x: Tensor) -> Tensor:
        return x[along(self.axis, slice(self.start, self.start + self.size))]


def prune_rows(graph: Graph) -> Graph:
    # What each reader wants of a tensor; None means all of it.
    wanted: dict[Tensor, set[Window | None]] = {x: {None} for x in graph.outputs.values()}
    narrowed: dict[Tensor, Window] = {}
    for node in reversed(graph.nodes()):
        window, *others = wanted.get(node, {None})
        if window and not others and node.op.follows(window.axis, *node.inputs) is not None:
            narrowed[node] = window
        for operand, part in zip(node.inputs, _needs(node, narrowed.get(node)), strict=True):
            wanted.setdefault(operand, set()).add(part)

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if window := narrowed.get(node):
            operands = [
                new[x] if x in narrowed or part is None else part.cut(new[x])
                for x, part in zip(node.inputs, _needs(node, window), strict=True)
            ]
            return Tensor(node.op.resized(window.axis, window.size), operands)
        if isinstance(node.op, View) and (window := narrowed.get(node.inputs[0])):
            source, rest = new[node.inputs[0]], replaced(node.op.starts, window.axis, 0)
            whole = source.shape == node.shape and set(node.op.steps) == {1}
            return source if whole else replace(node.op, starts=rest)(source)
        return None

    return rewrite(graph, rule)


def _needs(node: Tensor, window: Window | None) -> list[Window | None]:
    """The part of each input that `node` reads to give this window of itself."""
    if window:
        axes = node.op.follows(window.axis, *node.inputs) or ()
        return [None if axis is None else window._replace(axis=axis) for axis in axes]
    if isinstance(view := node.op, View):
        for axis, dim in enumerate(node.inputs[0].shape):
            size = view.shape[axis]
            if isinstance(dim, Size) and isinstance(size, int) and view.steps[axis] == 1:
                return [Window(axis, view.starts[axis], size)]
    return [None] * len(node.inputs)
