"""Shared weights against the rows of a whole batch, with the epilogue applied tile by tile."""

from __future__ import annotations

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import Panels, reserve_matrix
from graphrt.codegen.tiles import Matrix, Panel, Prefetch, multiply, sum_type
from graphrt.graph.sizes import fixed, product
from graphrt.ops.packed import PackedMulMat, word_size
from graphrt.passes.groups import DenseGroup
from graphrt.simd.values import BITS, Count, Value

_BLOCK_ROWS = 288  # So many rows stay in L2 while every panel passes over them.


def emit_dense(frame: Frame, group: DenseGroup) -> None:
    k, (w, x) = frame.k, group.product.inputs
    columns, full = fixed(group.product.shape[-1]), k.target.panel_width
    depth, panels = fixed(x.shape[-1]) // word_size(x.dtype), -(-columns // full)

    rows = frame.batch.total(product(x.shape[:-1]))
    blocks = (rows + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    with frame.share(blocks * panels) as piece:
        block, column = piece // panels, piece % panels * full
        span = block * rows // blocks, (block + 1) * rows // blocks
        width = k.min(columns - column, full) if columns % full else full
        if isinstance(group.product.op, PackedMulMat):
            halved = word_size(w.dtype) > word_size(x.dtype)
            words = frame.memory[w].cast("i16" if halved else sum_type(x.dtype)) + column * depth
            _sweep(frame, group, Panel(words, depth, k.target.tile_vectors), span, column, width)
        else:
            staged = Panels(frame, w, full)
            staged.stage((), column, width)
            with staged.each(0, width, width) as (_, _, panel):
                _sweep(frame, group, panel, span, column, width)


def _sweep(
    frame: Frame,
    group: DenseGroup,
    panel: Panel,
    span: tuple[Value, Value],
    column: Value,
    width: Count,
) -> None:
    """Run one panel down a block of rows."""
    k, x, root = frame.k, group.product.inputs[1], group.root
    height, (start, stop) = k.target.tile_rows, span
    a = Matrix(frame.memory[x].cast(sum_type(x.dtype)), panel.depth)
    sums = reserve_matrix(frame, height, k.target.panel_width)
    sums = Matrix(sums.words.cast(a.words.dtype), sums.stride)

    # Packed panels follow one another. Each tile fetches its share of the next.
    step_bytes = BITS[panel.words.dtype] // 8 * k.target.panel_width
    tiles = (stop - start + (height - 1)) // height
    pace = k.min((tiles + (step_bytes - 1)) // tiles, 64)
    ahead = k.var(panel.depth * step_bytes)
    with k.loop(start, stop, height) as top:
        count = k.min(stop - top, height)
        prefetch = Prefetch(panel.words.cast("u8") + ahead.value, pace)
        multiply(k, x.dtype, Matrix(a.row(top), a.stride), count, panel, sums, prefetch)
        ahead.value += pace * panel.depth
        # Every sequence's rows are contiguous, so a row's number in the batch locates it.
        with k.loop(count) as r, frame.moved(lambda each: (top + r) * frame.size(each.shape[-1])):
            for i in k.vectors(width):
                frame.bound[group.product] = lambda at, i=i: sums.row(r)[i].to("f32")  # type: ignore[misc]
                frame.memory[root][i + column] = frame.read(
                    root, (*[0] * (root.ndim - 1), i + column)
                )
