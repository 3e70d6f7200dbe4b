"""Shared weights against the rows of a whole batch, with the epilogue applied tile by tile."""

from __future__ import annotations

from typing import NamedTuple

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import Panels, reserve_matrix
from graphrt.codegen.tiles import Matrix, Panel, Prefetch, multiply, sum_type
from graphrt.graph.sizes import fixed, product
from graphrt.ops.packed import PackedMulMat, PairedMulMat, word_size
from graphrt.passes.groups import DenseGroup
from graphrt.simd.values import Count, Value

_BLOCK_ROWS = 288  # So many rows stay in L2 while every panel passes over them.
_FEW_ROWS = 48  # With no more than this, the weights' way from memory is the limit.
_CACHE_LINE = 64


class Piece(NamedTuple):
    """One panel's columns, for one block of rows."""

    top: Value
    bottom: Value
    column: Value
    width: Count


def emit_dense(frame: Frame, group: DenseGroup) -> None:
    k, op, (w, x) = frame.k, group.product.op, group.product.inputs
    columns, depth = fixed(group.product.shape[-1]), fixed(x.shape[-1]) // word_size(x.dtype)
    full = fixed(w.shape[2]) if isinstance(op, PackedMulMat) else k.target.panel_width
    panels = -(-columns // full)

    rows = frame.batch.total(product(x.shape[:-1]))
    blocks = (rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    first, last = frame.share(blocks * panels)
    with k.loop(first, last) as number:
        block, column = number // panels, number % panels * full
        width = k.min(columns - column, full) if columns % full else full
        piece = Piece(block * rows // blocks, (block + 1) * rows // blocks, column, width)
        if isinstance(op, PackedMulMat):
            halved = word_size(w.dtype) > word_size(x.dtype)
            words = frame.memory[w].cast("i16" if halved else sum_type(x.dtype)) + column * depth
            paired = op.PAIRED if isinstance(op, PairedMulMat) else 0
            # The panel after this part's last is probably another thread's.
            fetches = (number + 1 < last) | (rows > _FEW_ROWS)
            _sweep(
                frame, group, Panel(words, depth, full // k.target.lanes, paired), piece, fetches
            )
        else:
            staged = Panels(frame, w, full)
            staged.stage((), column, width)
            with staged.each(0, width, width) as (_, _, panel):
                _sweep(frame, group, panel, piece, k.typed(False, "bool"))


def _sweep(frame: Frame, group: DenseGroup, panel: Panel, piece: Piece, fetches: Value) -> None:
    """Run one panel down a block of rows. If it `fetches`, each tile gets its share of the next."""
    k, x, root = frame.k, group.product.inputs[1], group.root
    height, step_bytes = k.target.tile_rows, panel.step_bytes(k)
    a = Matrix(frame.memory[x].cast(sum_type(x.dtype)), panel.depth)
    sums = reserve_matrix(frame, height, k.target.panel_width)

    tiles = (piece.bottom - piece.top + (height - 1)) // height
    pace = k.select(fetches, k.min((tiles + step_bytes - 1) // tiles, _CACHE_LINE), 0)
    ahead = k.var(panel.depth * step_bytes)
    with k.loop(piece.top, piece.bottom, height) as top:
        count = k.min(piece.bottom - top, height)
        prefetch = Prefetch(panel.words.cast("u8") + ahead.value, pace)
        multiply(k, x.dtype, Matrix(a.row(top), a.stride), count, panel, sums, prefetch)
        ahead.value += pace * (panel.depth // panel.spans)
        # Every sequence's rows are contiguous, so a row's number in the batch locates it.
        with k.loop(count) as r, frame.moved(lambda each: (top + r) * frame.size(each.shape[-1])):
            row = sums.row(r).cast(group.product.dtype)
            frame.bound[group.product] = lambda at: row[at[-1] - piece.column]
            with k.widened(panel.vectors if isinstance(panel.vectors, int) else 1):
                for i in k.vectors(piece.width):
                    at = (*[0] * (root.ndim - 1), i + piece.column)
                    frame.memory[root][at[-1]] = frame.read(root, at)
