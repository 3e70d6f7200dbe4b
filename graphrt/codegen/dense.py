"""Shared weights against the rows of a whole batch, with the epilogue applied tile by tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphrt.codegen.abi import CACHE_LINE
from graphrt.codegen.encoded import EncodedTile
from graphrt.codegen.frame import Frame
from graphrt.codegen.routing import Rows, by_choice
from graphrt.codegen.runs import RunTile
from graphrt.codegen.staging import Panels, reserve_matrix
from graphrt.codegen.thin import thin_product
from graphrt.codegen.tiles import Matrix, Panel, Prefetch, multiply, sum_type
from graphrt.graph.sizes import fixed, product
from graphrt.ops.encoded import EncodedMulMat
from graphrt.ops.packed import PackedMulMat, PairedMulMat, word_size
from graphrt.ops.products import is_routed
from graphrt.ops.runs import SPANS, RunMulMat
from graphrt.ops.training import RoundedMulMat
from graphrt.passes.groups import DenseGroup
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Count, Value

_BLOCK_ROWS = 288  # So many rows stay in L2 while every panel passes over them.
_FEW_ROWS = 48  # With no more than this, the weights' way from memory is the limit.


class Piece(NamedTuple):
    """One panel's columns, for one block of rows."""

    rows: Rows
    column: Value
    width: Count
    leads: Value  # Whether this thread will want the next panel soon.

    def tiles(self, k: Kernel) -> Value:
        return (self.rows.height + (k.target.tile_rows - 1)) // k.target.tile_rows


Tile = Callable[[Matrix, Value, Matrix], None]  # Takes rows, their number, and where sums go.


def emit_dense(frame: Frame, group: DenseGroup) -> None:
    k, x, panels = frame.k, group.product.inputs[1], _panel_count(frame, group)
    if is_routed(group.product):
        with frame.sequences(), by_choice(frame, group) as (rows, choice):
            first, last = frame.share(panels, choice)
            with k.loop(first, last) as panel:
                _run(frame, group, rows, panel, panel + 1 < last)
        return
    total = frame.batch.total(product(x.shape[:-1]))
    blocks = (total + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    every = Matrix(
        frame.memory[x].cast(sum_type(x.dtype)), fixed(x.shape[-1]) // word_size(x.dtype)
    )
    first, last = frame.share(blocks * panels)
    with k.loop(first, last) as number:
        top, bottom = ((number // panels + end) * total // blocks for end in (0, 1))
        # Every sequence's rows are contiguous, so a row's number in the batch locates it.
        rows = Rows(Matrix(every.row(top), every.stride), bottom - top, lambda r: top + r)
        # The panel after this part's last is probably another thread's.
        _run(frame, group, rows, number % panels, (number + 1 < last) | (total > _FEW_ROWS))


def _panel_width(frame: Frame, group: DenseGroup) -> int:
    k, op = frame.k, group.product.op
    if isinstance(op, EncodedMulMat):
        return EncodedTile(op).vectors(k) * k.target.lanes
    packed = isinstance(op, PackedMulMat)
    return fixed(group.product.inputs[0].shape[2]) if packed else k.target.panel_width


def _panel_count(frame: Frame, group: DenseGroup) -> int:
    return -(-fixed(group.product.shape[-1]) // _panel_width(frame, group))


def _run(frame: Frame, group: DenseGroup, rows: Rows, panel: Value, leads: Value) -> None:
    op, columns, full = group.product.op, fixed(group.product.shape[-1]), _panel_width(frame, group)
    width = frame.k.min(columns - panel * full, full) if columns % full else full
    ways = {EncodedMulMat: _encoded, PackedMulMat: _packed, RoundedMulMat: _rounded}
    run = next((way for kind, way in ways.items() if isinstance(op, kind)), _staged)
    run(frame, group, Piece(rows, panel * full, width, leads), full)


def _packed(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights that were laid out in panels at load. Each tile fetches its share of the next."""
    k, op, (w, x) = frame.k, group.product.op, group.product.inputs
    depth, halved = fixed(w.shape[1]), fixed(w.shape[3]) < word_size(w.dtype)
    dot, own = ("u4", RunTile(SPANS)) if isinstance(op, RunMulMat) else (x.dtype, None)
    words = frame.memory[w].cast("i16" if halved else sum_type(x.dtype)) + piece.column * depth
    paired = op.PAIRED if isinstance(op, PairedMulMat) else 0
    panel = Panel(words, depth, full // k.target.lanes, paired)

    tiles, step_bytes = piece.tiles(k), panel.step_bytes(k)
    pace = k.select(piece.leads, k.min((tiles + step_bytes - 1) // tiles, CACHE_LINE), 0)
    ahead = k.var(depth * step_bytes)

    def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
        prefetch = Prefetch(words.cast("u8") + ahead.value, pace)
        multiply(k, dot, rows, count, panel, sums, prefetch, own)
        ahead.value += pace * (depth // panel.spans)

    _sweep(frame, group, piece, panel.vectors, tile)


def _staged(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights in a float type, read where they lie."""
    k, w, lone = frame.k, group.product.inputs[0], piece.rows.height.equals(1)
    staged = Panels(frame, w, full)
    with k.when(~lone):
        staged.stage(piece.rows.stack, piece.column, piece.width)
    with staged.each(0, piece.width, piece.width) as (_, _, panel):

        def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
            with k.when(lone):
                thin_product(
                    frame, w, piece.rows.stack, piece.column, piece.width, [rows.words], sums
                )
            with k.when(~lone):
                multiply(k, "f32", rows, count, panel, sums)

        _sweep(frame, group, piece, panel.vectors, tile)


def _rounded(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """f32 weights, rounded to int16 as they are staged."""
    k, staged = frame.k, Panels(frame, group.product.inputs[0], full, "i16")
    staged.stage(piece.rows.stack, piece.column, piece.width)
    with staged.each(0, piece.width, piece.width) as (_, _, panel):

        def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
            staged.multiply(rows, count, panel, sums, (0, staged.depth))
            with k.loop(count) as r:
                for i in k.vectors(piece.width):
                    sums.row(r)[i] = staged.sum_at(sums.row(r), i, i)

        whole = full // k.target.lanes if isinstance(piece.width, int) else panel.vectors
        _sweep(frame, group, piece, whole, tile)


def _encoded(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights in blocks, read where they lie. Each tile fetches its share of the next panel."""
    k, op, (w, x, *_) = frame.k, group.product.op, group.product.inputs
    assert isinstance(op, EncodedMulMat)
    (columns, row_bytes), encoded = map(fixed, w.shape[-2:]), EncodedTile(op)
    groups, lone = fixed(x.shape[-1]) // op.rows.stride, piece.rows.height.equals(1)
    # The last panel steps back to be whole, and writes some columns again, to the same values.
    piece = piece._replace(column=k.min(piece.column, columns - full), width=full)
    blocks = frame.memory[w] + frame.offset(w, (*piece.rows.stack, piece.column, 0))  # type: ignore[operator]
    words = frame.reserve(groups * encoded.stride * full, "i32")
    with k.when(~lone):
        encoded.decode(k, blocks, row_bytes, words)
    panel, size = Panel(words, groups, encoded.vectors(k)), full * row_bytes
    steps = piece.tiles(k) * groups
    pace, ahead = k.select(piece.leads, (steps + size - 1) // steps, 0), k.var(size)

    def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
        with k.when(lone):
            encoded.one_row(k, blocks, row_bytes, rows.words, sums.words)
        with k.when(~lone):
            prefetch = Prefetch(blocks + ahead.value, pace)
            multiply(k, op.rows.dot, rows, count, panel, sums, prefetch, encoded)
            ahead.value += pace * groups

    _sweep(frame, group, piece, panel.vectors, tile)


def _sweep(frame: Frame, group: DenseGroup, piece: Piece, vectors: Count, tile: Tile) -> None:
    """Run one panel down a block of rows."""
    k, root, rows, height = frame.k, group.root, piece.rows, frame.k.target.tile_rows
    sums = reserve_matrix(frame, height, k.target.panel_width)
    with k.loop(0, rows.height, height) as top:
        count = k.min(rows.height - top, height)
        tile(Matrix(rows.matrix.row(top), rows.matrix.stride), count, sums)
        with k.loop(count) as r:
            number, row = rows.number(top + r), sums.row(r).cast(group.product.dtype)
            frame.bound[group.product] = lambda at: row[at[-1] - piece.column]
            with frame.moved(lambda each: number * frame.size(each.shape[-1])):
                with k.widened(vectors if isinstance(vectors, int) else 1):
                    for i in k.vectors(piece.width):
                        at = (*[0] * (root.ndim - 1), i + piece.column)
                        frame.memory[root][at[-1]] = frame.read(root, at)
