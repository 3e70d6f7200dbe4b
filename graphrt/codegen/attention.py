"""Products within one sequence, and attention, which is two of them with a softmax between.

Rows go through in blocks, so attention holds scores for one block of queries and never n by n.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import Panels, reserve_matrix, stage_rows
from graphrt.codegen.tiles import Matrix, Panel, multiply
from graphrt.graph.sizes import product
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.ops.views import Permute
from graphrt.passes.groups import AttentionGroup, ProductGroup
from graphrt.simd.values import Count, Pointer, Value

_BLOCK_ROWS = 24


class Block(NamedTuple):
    """Some rows of one matrix in a stack, such as one head's queries."""

    stack: Position
    first: Value
    rows: Value

    def outer(self, row: Value) -> Position:
        return (*self.stack, self.first + row)


def emit_product(frame: Frame, group: ProductGroup) -> None:
    w, x = group.product.inputs
    with frame.sequences():
        columns = Panels(frame, w, w.shape[-2])
        with _blocks(frame, group, [columns]) as block:
            _finish(frame, group, block, _staged(frame, x, block), columns, (0, columns.depth))


def emit_attention(frame: Frame, group: AttentionGroup) -> None:
    k, (key, query), value = frame.k, group.scores.inputs, group.product.inputs[0]
    with frame.sequences():
        keys, values = Panels(frame, key, key.shape[-2]), Panels(frame, value, value.shape[-2])
        scores = reserve_matrix(frame, _BLOCK_ROWS, key.shape[-2])
        scales = frame.reserve(_BLOCK_ROWS)
        with _blocks(frame, group, [keys, values]) as block:
            queries = _staged(frame, query, block)
            start, stop = _visible_keys(frame, group, block)
            with keys.each(start, stop, values.depth) as (column, _, panel):
                out = Matrix(scores.words + column, scores.stride)
                multiply(k, "f32", queries, block.rows, panel, out)
            with k.loop(block.rows) as r:
                frame.bound[group.scores] = lambda at: scores.row(r)[at[-1]]
                row = frame.row(group.logits, block.outer(r))
                logits = replace(row, size=stop - start, at=lambda i: row[i + start])
                # Dividing the block's output is cheaper than dividing its weights.
                _, scales[r] = logits.soft_max(scores.row(r) + start)
            _finish(frame, group, block, scores, values, (start, stop), scales)


@contextmanager
def _blocks(frame: Frame, group: ProductGroup, operands: list[Panels]) -> Iterator[Block]:
    """Loop over this part's blocks, staging the operands each time that a new matrix begins."""
    k, stack_shape = frame.k, group.product.shape[:-2]
    rows = k.index(frame.size(group.product.shape[-2]))
    blocks = (rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    staged = k.var(-1)
    with frame.share(blocks * frame.size(product(stack_shape))) as piece:
        matrix, first = piece // blocks, piece % blocks * _BLOCK_ROWS
        stack = frame.unravel(matrix, stack_shape)
        with k.when(matrix.differs(staged.value)):
            staged.value = matrix
            for panels in operands:
                panels.stage(stack, 0, frame.size(panels.w.shape[-2]))
        yield Block(stack, first, k.min(rows - first, _BLOCK_ROWS))


def _staged(frame: Frame, x: Tensor, block: Block) -> Matrix:
    rows = reserve_matrix(frame, _BLOCK_ROWS, x.shape[-1])
    stage_rows(frame, x, *block, rows)
    return rows


def _visible_keys(frame: Frame, group: AttentionGroup, block: Block) -> tuple[Count, Count]:
    """The range of keys outside which the mask hides all from this block. It starts on a panel."""
    k, count = frame.k, frame.size(group.scores.shape[-1])
    if group.visible is None:
        return 0, count
    start, stop = k.var(count), k.var(0)
    for keys in k.vectors(count):
        seen = k.var(k.zeros("bool"))
        with k.loop(block.rows) as r:
            seen.value |= frame.read(group.visible, (*block.outer(r), keys))
        with k.when(k.in_use(seen.value).any()):
            start.value = k.min(start.value, keys.start)
            stop.value = k.min(count, keys.start + k.target.lanes)
    return k.min(start.value, stop.value) & -k.target.panel_width, stop.value


def _finish(
    frame: Frame,
    group: ProductGroup,
    block: Block,
    rows: Matrix,
    columns: Panels,
    depth: tuple[Count, Count],
    scales: Pointer | None = None,
) -> None:
    """Multiply over a range of the depth, apply the epilogue, and write the block's results."""
    k, root, (start, stop) = frame.k, group.root, depth
    sums = reserve_matrix(frame, _BLOCK_ROWS, k.target.panel_width)
    total = frame.size(root.shape[-1])
    with columns.each(0, total, total) as (column, width, panel):
        part = Panel(
            panel.words + start * panel.vectors * k.target.lanes, stop - start, panel.vectors
        )
        multiply(k, "f32", Matrix(rows.words + start, rows.stride), block.rows, part, sums)
        with k.loop(block.rows) as r:
            for i in k.vectors(width):
                summed = sums.row(r)[i] * scales[r] if scales else sums.row(r)[i]
                frame.bound[group.product] = lambda at, summed=summed: summed  # type: ignore[misc]
                at = (*block.outer(r), i + column)
                place = tuple(at[a] for a in root.op.axes) if isinstance(root.op, Permute) else at
                frame.memory[root][frame.offset(root, place)] = frame.read(group.result, at)
