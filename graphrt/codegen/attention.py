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
from graphrt.codegen.thin import thin_product
from graphrt.codegen.tiles import Matrix, transpose
from graphrt.graph.sizes import Dim, Shape, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.ops.products import RelativeMulMat
from graphrt.ops.views import Diagonals, Permute
from graphrt.passes.groups import AttentionGroup, ProductGroup
from graphrt.simd.values import Count, Index, Pointer, Value

_BLOCK_ROWS, _MOST_HEADS = 24, 8


class Block(NamedTuple):
    """Some rows of one matrix in a stack, such as one head's queries."""

    stack: Position
    first: Value
    rows: Value
    sideways: bool = False  # Whether they are instead the same row of neighbouring matrices.

    def outer(self, row: Index) -> Position:
        if self.sideways:
            return (*self.stack[:-1], self.stack[-1] + row, self.first)
        return (*self.stack, row + self.first)


Sums = Callable[[Value, Index], Value]  # By the row in the block, and the column.


def emit_product(frame: Frame, group: ProductGroup) -> None:
    w, x = group.product.inputs
    with frame.sequences():
        columns, width = Panels(frame, w, w.shape[-2], group.dtype), group.product.shape[-1]
        sums, count = reserve_matrix(frame, _BLOCK_ROWS, w.shape[-2]), frame.size(width)
        with _blocks(frame, group, [columns]) as block:

            def shift(r: Count) -> Count:
                relative = isinstance(group.product.op, RelativeMulMat)
                return frame.size(x.shape[-2] - 1) - block.first - r if relative else 0

            span = shift(block.rows - 1) & -frame.k.target.panel_width, shift(0) + count
            product = _multiplied(frame, x, block, columns, span, sums)
            _write(frame, group, block, lambda r, i: product(r, i + shift(r)), 0, count, width)


def emit_attention(frame: Frame, group: AttentionGroup) -> None:
    k, (queries, keys) = frame.k, group.scores.shape[-2:]
    with frame.sequences():
        if queries == 1:
            _one_query(frame, group)
        elif isinstance(queries, int) or queries == keys:
            _blocks_of_queries(frame, group)
        else:  # Such as a decoder's next token, against those that it remembers.
            lone = k.index(frame.size(queries)).equals(1)
            with k.when(lone):
                _one_query(frame, group)
            with k.when(~lone):
                _blocks_of_queries(frame, group)


def _one_query(frame: Frame, group: AttentionGroup) -> None:
    """Keys and values are read where they lie, once for several heads if those share them."""
    k, (key, query), value = frame.k, group.scores.inputs, group.product.inputs[0]
    shape, count, width = group.product.shape[:-2], frame.size(key.shape[-2]), value.shape[-2]
    sharing = 1 if _flips(group) else min(_sharing(x, shape) for x in (key, value))
    height = max(n for n in range(1, _MOST_HEADS + 1) if sharing % n == 0)
    rows, scores, sums = (
        reserve_matrix(frame, height, x) for x in (key.shape[-1], key.shape[-2], width)
    )
    totals = frame.reserve(height)
    with k.loop(*frame.share(frame.size(product(shape)) // height)) as piece:
        block = Block(frame.unravel(piece * height, shape), k.index(0), k.index(height), height > 1)
        with k.loop(height) as r:
            frame.row(query, block.outer(r)).keep(rows.row(r))
        thin_product(frame, key, block.stack, 0, count, [*map(rows.row, range(height))], scores)
        _weigh(frame, group, block, lambda r, i: scores.row(r)[i], scores, (0, count), totals)
        weights = [*map(scores.row, range(height))]
        thin_product(frame, value, block.stack, 0, frame.size(width), weights, sums)
        _write(
            frame,
            group,
            block,
            lambda r, i: sums.row(r)[i] / totals[r],
            0,
            frame.size(width),
            width,
        )


def _sharing(x: Tensor, stack: Shape) -> int:
    """How many matrices in a row, of a stack of this shape, read the same one of `x`."""
    if not stack or not isinstance(stack[-1], int) or (x.ndim > 2 and x.shape[-3] != 1):
        return 1
    return stack[-1]


def _blocks_of_queries(frame: Frame, group: AttentionGroup) -> None:
    k, (key, query), value = frame.k, group.scores.inputs, group.product.inputs[0]
    quantised = group.dtype != "f32"
    keys, values = (Panels(frame, x, x.shape[-2], group.dtype) for x in (key, value))
    scores = reserve_matrix(frame, _BLOCK_ROWS, key.shape[-2])
    steps, totals = frame.reserve(_BLOCK_ROWS), frame.reserve(_BLOCK_ROWS)
    with _blocks(frame, group, [keys, values]) as block:
        start, stop = _visible_keys(frame, group, block)
        score = _multiplied(frame, query, block, keys, (start, stop), scores)
        _weigh(frame, group, block, score, scores, (start, stop), totals)
        # Weights are at most 1, so their sum bounds their sum of squares.
        for i in k.vectors(block.rows):
            steps[i], totals[i] = totals[i], 1 / totals[i]
        weights = Matrix(scores.words + start, scores.stride)
        if quantised:
            quantise_rows(k, weights, block.rows, stop - start, steps)
            for i in k.vectors(block.rows):
                totals[i] *= steps[i]

        sums = reserve_matrix(frame, _BLOCK_ROWS, k.target.panel_width)
        total = frame.size(value.shape[-2])
        with values.each(0, total, total) as (column, width, panel):
            values.multiply(weights, block.rows, panel, sums, (start, stop))

            def context(r: Value, i: Index) -> Value:
                # Dividing the block's output is cheaper than dividing its weights.
                return values.sum_at(sums.row(r), i, i + column) * totals[r]

            _write(frame, group, block, context, column, width, k.target.panel_width)


def _multiplied(
    frame: Frame, x: Tensor, block: Block, columns: Panels, span: tuple[Count, Count], out: Matrix
) -> Sums:
    """A block of `x`'s rows against a range of columns that starts on a panel."""
    k, rows, quantised = (
        frame.k,
        reserve_matrix(frame, _BLOCK_ROWS, x.shape[-1]),
        columns.dtype != "f32",
    )
    steps = frame.reserve(_BLOCK_ROWS)
    stage_rows(frame, x, block.stack, block.first, block.rows, rows)
    if quantised:
        with k.loop(block.rows) as r:
            row = frame.row(x, block.outer(r)).held_in(rows.row(r))
            for i in k.vectors(columns.depth, columns.depth & -k.target.lanes):
                rows.row(r).store_whole(i, row[i])  # Zeros fill the last vector.
            steps[r] = row.map(lambda x: x * x).sum()
        quantise_rows(k, rows, block.rows, columns.depth, steps)
    with columns.each(*span, frame.size(columns.w.shape[-2])) as (column, _, panel):
        sums = Matrix(out.words + column, out.stride)
        columns.multiply(rows, block.rows, panel, sums, (0, columns.depth))

    def product(r: Value, column: Index) -> Value:
        summed = columns.sum_at(out.row(r), column, column)
        return summed * steps[r] if quantised else summed

    return product


def _weigh(
    frame: Frame,
    group: AttentionGroup,
    block: Block,
    score: Sums,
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
        source = matrix // min(_sharing(panels.w, stack_shape) for panels in operands)
        with k.when(source.differs(staged.value)):
            staged.value = source
            for panels in operands:
                panels.stage(stack, 0, frame.size(panels.w.shape[-2]))
        yield Block(stack, first, k.min(rows - first, _BLOCK_ROWS))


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


def _flips(group: ProductGroup) -> bool:
    """Whether the result's rows are stored as columns."""
    return isinstance(op := group.root.op, Permute) and op.axes[-1] != group.root.ndim - 1


def _write(
    frame: Frame,
    group: ProductGroup,
    block: Block,
    sums: Sums,
    first: Count,
    count: Count,
    most: Dim,
) -> None:
    """Apply the epilogue to `count` columns of a block, no more than `most`, and store them."""
    k, root, lanes = frame.k, group.root, frame.k.target.lanes
    axes = root.op.axes if isinstance(root.op, Permute) else range(root.ndim)

    def store(row: Index, column: Index, value: Value) -> None:
        at = (*block.outer(row), column + first)
        frame.memory[root][frame.offset(root, tuple(at[axis] for axis in axes))] = value

    results = reserve_matrix(frame, _BLOCK_ROWS, most) if _flips(group) else None
    with k.loop(block.rows) as r:
        for i in k.vectors(count):
            summed = sums(r, i)
            frame.bound[group.product] = lambda at, summed=summed: summed  # type: ignore[misc]
            result = frame.read(group.result, (*block.outer(r), i + first))
            if results:
                results.row(r).store_whole(i, result)
            else:
                store(r, i, result)
    if results:
        flipped = Matrix(frame.reserve((most + lanes) * lanes), lanes)
        with k.loop(0, block.rows, lanes) as top:
            height = k.min(block.rows - top, lanes)
            transpose(k, Matrix(results.row(top), results.stride), height, count, flipped)
            for i in k.vectors(height):
                with k.loop(count) as column:
                    store(i + top, column, flipped.row(column)[i])
