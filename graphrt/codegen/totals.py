"""Sums over a batch. Each part owns some of the output, and adds to it in the sequences' order.

So no two threads write one place, and the bits do not depend on how many there are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import reserve_matrix
from graphrt.codegen.tiles import Matrix, Panel, multiply, transpose
from graphrt.graph.sizes import fixed, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.training import TotalProduct, TotalRows
from graphrt.passes.groups import TotalGroup
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Count, Pointer, Value

_DEPTH, _HEIGHT, _WIDTH = 288, 48, 256  # Of the blocks of a product, which stay in L2.
_STRIP = 4  # Vectors that are added up side by side.


def emit_total(frame: Frame, group: TotalGroup) -> None:
    op = group.root.op
    emit = (
        _product if isinstance(op, TotalProduct) else _rows if isinstance(op, TotalRows) else _plain
    )
    emit(frame, group.root, frame.memory[group.root])


def _plain(frame: Frame, root: Tensor, out: Pointer) -> None:
    k, (*outer, width) = frame.k, map(fixed, root.shape or (1,))
    strip = _STRIP * k.target.lanes
    strips = -(-width // strip)
    span = frame.share(product(outer) * strips)  # type: ignore[arg-type]
    with frame.sequences(), k.loop(*span) as piece, k.widened(_STRIP):
        row, first = piece // strips, piece % strips * strip
        for i in k.vectors(k.min(width - first, strip) if width % strip else strip):
            at = (*frame.unravel(row, tuple(outer)), i + first)[: root.ndim]
            out[i + (row * width + first)] += frame.read(root.inputs[0], at)


def _rows(frame: Frame, root: Tensor, out: Pointer) -> None:
    k, (rows, ids), (size, width) = frame.k, root.inputs, map(fixed, root.shape)
    lanes = k.target.lanes
    first, last = (k.min(end * lanes, width) for end in frame.share(-(-width // lanes)))
    with frame.sequences(), k.loop(frame.size(product(ids.shape))) as number:
        at = frame.unravel(number, ids.shape)
        row = frame.read(ids, at).to("i64")
        with k.when((row >= 0) & (row < size)):  # If not, its lookup has failed the run.
            for i in k.vectors(last, first):
                out[i + row * width] += frame.read(rows, (*at, i))


def _product(frame: Frame, root: Tensor, out: Pointer) -> None:
    k, (height, width), full = frame.k, map(fixed, root.shape), frame.k.target.panel_width
    a, b = (Matrix(frame.memory[x], fixed(x.shape[1])) for x in root.inputs)
    depth, tall = frame.batch.total(root.inputs[0].shape[0]), k.target.tile_rows
    first, last = (k.min(end * tall, height) for end in frame.share(-(-height // tall)))
    panels, flipped = (
        frame.reserve(_DEPTH * _WIDTH),
        reserve_matrix(frame, _HEIGHT + k.target.lanes, _DEPTH),
    )
    square, sums = (
        reserve_matrix(frame, k.target.lanes, _HEIGHT),
        reserve_matrix(frame, _HEIGHT, full),
    )

    def copy(source: Pointer, count: Count, target: Pointer) -> None:
        for i in k.vectors(count):
            target.store_whole(i, source[i])

    blocks = (depth + (_DEPTH - 1)) // _DEPTH
    with k.loop(blocks) as block, _runs(k, 0, width, _WIDTH) as (left, across):
        top = block * depth // blocks
        steps = (block + 1) * depth // blocks - top
        with k.loop(steps) as step, _runs(k, 0, across, full) as (column, count):
            place = panels + (column * _DEPTH + step * full)
            for i in k.vectors(full if width % full else 0):
                place[i] = k.zeros()  # Stale memory might hold slow subnormals.
            copy(b.row(top + step) + (left + column), count if width % full else full, place)
        with _runs(k, first, last, _HEIGHT) as (row, rows):
            with _runs(k, 0, steps, k.target.lanes) as (step, count):
                with k.loop(count) as r:
                    copy(a.row(top + step + r) + row, rows, square.row(r))
                transpose(k, square, count, rows, Matrix(flipped.words + step, flipped.stride))
            with _runs(k, 0, across, full) as (column, count):
                panel = Panel(panels + column * _DEPTH, steps, k.target.tile_vectors)
                multiply(k, "f32", flipped, rows, panel, sums)
                with k.loop(rows) as r:
                    for i in k.vectors(count if width % full else full):
                        out[i + ((row + r) * width + left + column)] += sums.row(r)[i]


@contextmanager
def _runs(k: Kernel, start: Count, stop: Count, most: int) -> Iterator[tuple[Value, Value]]:
    """Loop over a range in runs, giving each one's start and length."""
    with k.loop(start, stop, most) as first:
        yield first, k.min(stop - first, most)
