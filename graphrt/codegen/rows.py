"""Row programs: everything that is not a product, a row at a time.

A residual, a norm, its affine step and the quantising for the next product are one such kernel.
"""

from __future__ import annotations

from collections import defaultdict

from graphrt.codegen.frame import Frame
from graphrt.errors import GraphError
from graphrt.graph.sizes import product
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position, RowOp
from graphrt.ops.lookups import appends
from graphrt.passes.groups import RowGroup, is_free
from graphrt.simd.rows import Row
from graphrt.simd.values import Count, Value


def emit_rows(frame: Frame, group: RowGroup) -> None:
    shape, kept = group.root.shape[:-1], _worth_keeping(group)
    with frame.sequences():
        skipped = _rows_in_place(frame, group)
        with frame.k.loop(*frame.share(frame.size(product(shape)) - skipped)) as number:
            outer = frame.unravel(number + skipped, shape)
            for node in group.nodes:
                if node in group.aligned:
                    _bind(frame, node, _compute(frame, node, outer, node in kept))


def _rows_in_place(frame: Frame, group: RowGroup) -> Count:
    """If rows are added to a state, in the state's own memory, the old ones are there already."""
    root = group.root
    if not appends(root) or root.ndim < 2 or len(group.outputs) > 1:
        return 0
    old = root.inputs[0]
    same = frame.memory[old].address.equals(frame.memory[root].address)
    return frame.k.select(same, frame.k.index(frame.size(product(old.shape[:-1]))), 0)


def _compute(frame: Frame, node: Tensor, outer: Position, keep: bool) -> Row | Value | None:
    """Do what must be done now for one node's row; None if its readers can do it all."""
    result: Row | Value
    if isinstance(node.op, RowOp):
        (x,) = node.inputs
        result = node.op.emit(frame.k, frame.row(x, outer))
        if not isinstance(result, Row | Value) or getattr(result, "lanes", 1) > 1:
            raise GraphError(f"it must return a row or one number, not {type(result).__name__}")
        # Memory is laid out by the type rule, so a row of another width would overrun it.
        width = result.size if isinstance(result, Row) else 1
        if node.shape != ((*x.shape[:-1], width) if isinstance(width, int) else x.shape):
            raise GraphError(f"what it returns for each row of {x.type} does not make {node.type}")
    else:
        result = frame.row(node, outer)
    if isinstance(result, Row) and set(node.shape[-1:]) <= {1}:
        result = result[0]
    if node in set(frame.group.outputs):
        place = frame.memory[node] + frame.offset(node, (*outer, 0)[: node.ndim])  # type: ignore[operator]
        if isinstance(result, Row):
            return result.keep(place)
        place[0] = result
    if isinstance(result, Row) and keep:
        return result.keep()
    return result if isinstance(result, Value) or isinstance(node.op, RowOp) else None


def _bind(frame: Frame, node: Tensor, result: Row | Value | None) -> None:
    if result is not None:
        frame.bound[node] = lambda at: result[at[-1]] if isinstance(result, Row) else result


def _worth_keeping(group: RowGroup) -> set[Tensor]:
    """The nodes that more than one pass over the row would otherwise compute."""
    passes: defaultdict[Tensor, set[tuple[Tensor, int]]] = defaultdict(set)
    kept = set()
    for node in reversed(group.nodes):
        if len(passes[node]) > 1 and not is_free(node):
            kept.add(node)
        if isinstance(node.op, RowOp):
            own = {(node, 0), (node, int(node.op.rereads))}
        else:
            own = {(node, 0)} if node in kept | set(group.outputs) else passes[node]
        for operand in node.inputs:
            passes[operand] |= own
    return kept
