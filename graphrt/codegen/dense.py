"""Shared weights against the rows of a whole batch, with the epilogue applied tile by tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphrt.codegen.abi import CACHE_LINE
from graphrt.codegen.encoded import EncodedTile
from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import Panels, reserve_matrix
from graphrt.codegen.tiles import Matrix, Panel, Prefetch, multiply, sum_type
from graphrt.graph.sizes import fixed, product
from graphrt.ops.encoded import EncodedMulMat
from graphrt.ops.packed import PackedMulMat, PairedMulMat, word_size
from graphrt.passes.groups import DenseGroup
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Count, Value

_BLOCK_ROWS = 288  # So many rows stay in L2 while every panel passes over them.
_FEW_ROWS = 48  # With no more than this, the weights' way from memory is the limit.


class Piece(NamedTuple):
    """One panel's columns, for one block of rows."""

    top: Value
    bottom: Value
    column: Value
    width: Count
    leads: Value  # Whether this thread will want the next panel soon.

    def tiles(self, k: Kernel) -> Value:
        return (self.bottom - self.top + (k.target.tile_rows - 1)) // k.target.tile_rows


Tile = Callable[[Matrix, Value, Matrix], None]  # Takes rows, their number, and where sums go.


def emit_dense(frame: Frame, group: DenseGroup) -> None:
    k, op, (w, x) = frame.k, group.product.op, group.product.inputs
    if isinstance(op, EncodedMulMat):
        run, full = _encoded, EncodedTile(op).vectors(k) * k.target.lanes
    elif isinstance(op, PackedMulMat):
        run, full = _packed, fixed(w.shape[2])
    else:
        run, full = _staged, k.target.panel_width
    columns = fixed(group.product.shape[-1])
    panels = -(-columns // full)

    rows = frame.batch.total(product(x.shape[:-1]))
    blocks = (rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    first, last = frame.share(blocks * panels)
    with k.loop(first, last) as number:
        block, column = number // panels, number % panels * full
        width = k.min(columns - column, full) if columns % full else full
        top, bottom = block * rows // blocks, (block + 1) * rows // blocks
        # The panel after this part's last is probably another thread's.
        leads = (number + 1 < last) | (rows > _FEW_ROWS)
        run(frame, group, Piece(top, bottom, column, width, leads), full)


def _packed(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights that were laid out in panels at load. Each tile fetches its share of the next."""
    k, op, (w, x) = frame.k, group.product.op, group.product.inputs
    depth = fixed(x.shape[-1]) // word_size(x.dtype)
    halved = word_size(w.dtype) > word_size(x.dtype)
    words = frame.memory[w].cast("i16" if halved else sum_type(x.dtype)) + piece.column * depth
    paired = op.PAIRED if isinstance(op, PairedMulMat) else 0
    panel = Panel(words, depth, full // k.target.lanes, paired)

    tiles, step_bytes = piece.tiles(k), panel.step_bytes(k)
    pace = k.select(piece.leads, k.min((tiles + step_bytes - 1) // tiles, CACHE_LINE), 0)
    ahead = k.var(depth * step_bytes)

    def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
        prefetch = Prefetch(words.cast("u8") + ahead.value, pace)
        multiply(k, x.dtype, rows, count, panel, sums, prefetch)
        ahead.value += pace * (depth // panel.spans)

    _sweep(frame, group, piece, panel.vectors, tile)


def _staged(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights in f32, read where they lie."""
    staged = Panels(frame, group.product.inputs[0], full)
    staged.stage((), piece.column, piece.width)
    with staged.each(0, piece.width, piece.width) as (_, _, panel):

        def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
            multiply(frame.k, "f32", rows, count, panel, sums)

        _sweep(frame, group, piece, panel.vectors, tile)


def _encoded(frame: Frame, group: DenseGroup, piece: Piece, full: int) -> None:
    """Weights in blocks, read where they lie. Each tile fetches its share of the next panel."""
    k, op, (w, x) = frame.k, group.product.op, group.product.inputs
    assert isinstance(op, EncodedMulMat)
    (columns, row_bytes), encoded = map(fixed, w.shape), EncodedTile(op)
    groups = fixed(x.shape[-1]) // op.rows.stride
    # The last panel steps back to be whole, and writes some columns again, to the same values.
    piece = piece._replace(column=k.min(piece.column, columns - full), width=full)
    words = frame.reserve(groups * encoded.stride * full, "i32")
    blocks = frame.memory[w] + piece.column * row_bytes
    encoded.decode(k, blocks, row_bytes, words)
    panel, size = Panel(words, groups, encoded.vectors(k)), full * row_bytes
    steps = piece.tiles(k) * groups
    pace, ahead = k.select(piece.leads, (steps + size - 1) // steps, 0), k.var(size)

    def tile(rows: Matrix, count: Value, sums: Matrix) -> None:
        prefetch = Prefetch(blocks + ahead.value, pace)
        multiply(k, op.rows.dot, rows, count, panel, sums, prefetch, encoded)
        ahead.value += pace * groups

    _sweep(frame, group, piece, panel.vectors, tile)


def _sweep(frame: Frame, group: DenseGroup, piece: Piece, vectors: Count, tile: Tile) -> None:
    """Run one panel down a block of rows."""
    k, x, root = frame.k, group.product.inputs[1], group.root
    height, stride = k.target.tile_rows, fixed(x.shape[-1]) // word_size(x.dtype)
    a = Matrix(frame.memory[x].cast(sum_type(x.dtype)), stride)
    sums = reserve_matrix(frame, height, k.target.panel_width)
    with k.loop(piece.top, piece.bottom, height) as top:
        count = k.min(piece.bottom - top, height)
        tile(Matrix(a.row(top), a.stride), count, sums)
        # Every sequence's rows are contiguous, so a row's number in the batch locates it.
        with k.loop(count) as r, frame.moved(lambda each: (top + r) * frame.size(each.shape[-1])):
            row = sums.row(r).cast(group.product.dtype)
            frame.bound[group.product] = lambda at: row[at[-1] - piece.column]
            with k.widened(vectors if isinstance(vectors, int) else 1):
                for i in k.vectors(piece.width):
                    at = (*[0] * (root.ndim - 1), i + piece.column)
                    frame.memory[root][at[-1]] = frame.read(root, at)
