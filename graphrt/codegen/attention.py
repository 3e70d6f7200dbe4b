"""Products within one sequence, and attention, which is two of them with a softmax between.

Rows go through in blocks, so attention holds scores for one block of queries and never n by n.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import Panels, quantise_rows, reserve_matrix, stage_rows
from graphrt.codegen.tiles import Matrix
from graphrt.graph.sizes import product
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.ops.views import Diagonals, Permute
from graphrt.passes.groups import AttentionGroup, ProductGroup
from graphrt.simd.values import Count, Index, Pointer, Value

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
    quantised = group.dtype != "f32"
    with frame.sequences():
        keys, values = (Panels(frame, x, x.shape[-2], group.dtype) for x in (key, value))
        scores = reserve_matrix(frame, _BLOCK_ROWS, key.shape[-2])
        steps, totals = frame.reserve(_BLOCK_ROWS), frame.reserve(_BLOCK_ROWS)

        def score(r: Value, column: Index) -> Value:
            product = keys.sum_at(scores.row(r), column, column)
            return product * steps[r] if quantised else product

        with _blocks(frame, group, [keys, values]) as block:
            queries = _staged(frame, query, block)
            if quantised:
                with k.loop(block.rows) as r:
                    row = frame.row(query, block.outer(r)).held_in(queries.row(r))
                    for i in k.vectors(keys.depth, keys.depth & -k.target.lanes):
                        queries.row(r).store_whole(i, row[i])  # Zeros fill the last vector.
                    steps[r] = row.map(lambda x: x * x).sum()
                quantise_rows(k, queries, block.rows, keys.depth, steps)
            start, stop = _visible_keys(frame, group, block)
            with keys.each(start, stop, values.depth) as (column, _, panel):
                out = Matrix(scores.words + column, scores.stride)
                keys.multiply(queries, block.rows, panel, out, (0, keys.depth))

            _weigh(frame, group, block, score, scores, (start, stop), totals)
            # Weights are at most 1, so their sum bounds their sum of squares.
            for i in k.vectors(block.rows):
                steps[i], totals[i] = totals[i], 1 / totals[i]
            weights = Matrix(scores.words + start, scores.stride)
            if quantised:
                quantise_rows(k, weights, block.rows, stop - start, steps)
                for i in k.vectors(block.rows):
                    totals[i] *= steps[i]
            # Dividing the block's output is cheaper than dividing its weights.
            _finish(frame, group, block, weights, values, (start, stop), totals)


def _weigh(
    frame: Frame,
    group: AttentionGroup,
    block: Block,
    score: Callable[[Value, Index], Value],
    out: Matrix,
    span: tuple[Count, Count],
    totals: Pointer,
) -> None:
    """Write exp(logit - largest logit), padded with zeros to whole vectors, and each row's total.

    Each pass covers all rows before the next begins, so that their long chains overlap.
    """
    k, (start, stop) = frame.k, span
    with k.loop(block.rows) as r:
        frame.bound[group.scores] = lambda at: score(r, at[-1])
        peak = k.var(k.zeros() - math.inf)
        for i in k.vectors(stop, start):
            logit = frame.read(group.logits, (*block.outer(r), i))
            logit = logit if k.mask is None else k.select(k.mask, logit, -math.inf)
            out.row(r).store_whole(i, logit)
            peak.value = k.max(peak.value, logit)
        totals[r] = peak.value.across(k.max)
    with k.loop(block.rows) as r:
        largest, total = totals[r], k.var(k.zeros())
        with k.loop(start, stop, k.target.lanes) as first:
            weight = out.row(r)[k.ramp(first)] = k.decay(out.row(r)[k.ramp(first)] - largest)
            total.value += weight
        totals[r] = total.value.across(operator.add)


@contextmanager
def _blocks(frame: Frame, group: ProductGroup, operands: list[Panels]) -> Iterator[Block]:
    """Loop over this part's blocks, staging the operands each time that a new matrix begins."""
    k, stack_shape = frame.k, group.product.shape[:-2]
    rows = k.index(frame.size(group.product.shape[-2]))
    blocks = (rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    staged = k.var(-1)
    with k.loop(*frame.share(blocks * frame.size(product(stack_shape)))) as piece:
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
    # In a band, the last row and `reach` more columns of it hold every entry that the block has.
    view, rank = group.visible.op, group.visible.ndim
    banded = isinstance(view, Diagonals) and view.axes == (rank - 2, rank - 1)
    reach = block.rows - 1 if banded and group.visible not in frame.operands else k.index(0)
    low, high = k.var(k.zeros("i32") + k.index(count + reach, "i32")), k.var(k.zeros("i32"))
    for keys in k.vectors(count + reach):
        seen = k.var(k.zeros("bool"))
        with k.loop(reach, block.rows) as r:
            seen.value |= frame.read(group.visible, (*block.outer(r), keys))
        with k.when((shown := k.in_use(seen.value)).any()):
            low.value = k.select(shown, k.min(low.value, keys.vector("i32")), low.value)
            high.value = k.select(shown, keys.vector("i32") + 1, high.value)
    start = k.max(low.value.across(k.min).to("i64") - reach, 0)
    stop = k.min(high.value.across(k.max).to("i64"), count)
    return k.min(start, stop) & -k.target.panel_width, stop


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
    k, root = frame.k, group.root
    sums = reserve_matrix(frame, _BLOCK_ROWS, k.target.panel_width)
    total = frame.size(root.shape[-1])
    with columns.each(0, total, total) as (column, width, panel):
        columns.multiply(rows, block.rows, panel, sums, depth)
        with k.loop(block.rows) as r:
            for i in k.vectors(width):
                summed = columns.sum_at(sums.row(r), i, i + column)
                summed = summed * scales[r] if scales else summed
                frame.bound[group.product] = lambda at, summed=summed: summed  # type: ignore[misc]
                at = (*block.outer(r), i + column)
                place = tuple(at[a] for a in root.op.axes) if isinstance(root.op, Permute) else at
                frame.memory[root][frame.offset(root, place)] = frame.read(group.result, at)
