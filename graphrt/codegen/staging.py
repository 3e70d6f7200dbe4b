"""Lay a product's operands out for the tile loops. Whatever is fused into them runs here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrt.codegen.frame import Frame
from graphrt.codegen.tiles import Matrix, Panel, transpose
from graphrt.graph.sizes import Dim
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.ops.views import Permute
from graphrt.simd.values import Count, Value


def round_up(count: Count, multiple: int) -> Count:
    return (count + (multiple - 1)) // multiple * multiple


def reserve_matrix(frame: Frame, rows: int, width: Dim) -> Matrix:
    """Private rows, each a whole number of vectors."""
    lanes = frame.k.target.lanes
    return Matrix(frame.reserve(rows * (width + lanes)), round_up(frame.size(width), lanes))


def stage_rows(
    frame: Frame, x: Tensor, stack: Position, first: Count, count: Count, out: Matrix
) -> None:
    with frame.k.loop(count) as r:
        frame.row(x, (*stack, first + r)).keep(out.row(r))


class Panels:
    """Up to `capacity` rows of a product's first operand, as the columns of panels."""

    def __init__(self, frame: Frame, w: Tensor, capacity: Dim) -> None:
        self.frame, self.w = frame, w
        lanes, depth = frame.k.target.lanes, w.shape[-1]
        self.depth = frame.size(depth)
        self._words = frame.reserve((capacity + lanes) * (depth + lanes))
        self._rows = reserve_matrix(frame, lanes, depth) if self._runs_along_depth() else None

    @contextmanager
    def each(self, start: Count, stop: Count, end: Count) -> Iterator[tuple[Value, Value, Panel]]:
        """Loop over the panels that hold columns `start` to `stop`, of `end` that are staged.

        Gives each one's first column and its number of columns.
        """
        k = self.frame.k
        with k.loop(start, stop, k.target.panel_width) as column:
            width = k.min(end - column, k.target.panel_width)
            words = self._words + column * round_up(self.depth, k.target.lanes)
            vectors = round_up(width, k.target.lanes) // k.target.lanes
            yield column, width, Panel(words, self.depth, vectors)

    def stage(self, stack: Position, first: Count, count: Count) -> None:
        frame, k, lanes = self.frame, self.frame.k, self.frame.k.target.lanes
        with self.each(0, count, count) as (column, width, panel):
            out = Matrix(panel.words, panel.vectors * lanes)
            if self._rows:
                with k.loop(0, width, lanes) as offset:
                    rows = k.min(width - offset, lanes)
                    stage_rows(frame, self.w, stack, first + column + offset, rows, self._rows)
                    transpose(
                        k, self._rows, rows, self.depth, Matrix(out.words + offset, out.stride)
                    )
            else:
                with k.loop(self.depth) as step:
                    for i in k.vectors(width):
                        out.row(step)[i] = frame.read(self.w, (*stack, i + (first + column), step))

    def _runs_along_depth(self) -> bool:
        """Whether the depth is likely the contiguous axis in memory. A wrong guess is only slow."""
        tensor, axis = self.w, -1
        while tensor not in self.frame.operands and tensor.inputs:
            if isinstance(tensor.op, Permute) and -axis <= tensor.ndim:
                axis = tensor.op.axes[axis] - tensor.ndim
            tensor = max(tensor.inputs, key=lambda operand: operand.ndim)
        return axis == -1
