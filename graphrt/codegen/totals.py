"""Sums over a batch. Each part owns some of the output, and adds to it in the sequences' order.

So no two threads write one place, and the bits do not depend on how many there are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrt.codegen.frame import Frame
from graphrt.codegen.staging import quantise_columns, reserve_matrix
from graphrt.codegen.tiles import Matrix, Panel, multiply, sum_type, transpose
from graphrt.graph.sizes import fixed, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.packed import word_size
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
    assert isinstance(root.op, TotalProduct)
    k, (height, width), dtype = frame.k, map(fixed, root.shape), root.op.dtype
    lanes, full, tall = k.target.lanes, k.target.panel_width, k.target.tile_rows
    depth, word = frame.batch.total(root.inputs[0].shape[0]), word_size(dtype)
    first, last = (k.min(end * tall, height) for end in frame.share(-(-height // tall)))
    a = _Columns(frame, root.inputs[0], _HEIGHT, _HEIGHT, dtype)
    b = _Columns(frame, root.inputs[1], _WIDTH, full, dtype)
    flipped = reserve_matrix(frame, _HEIGHT + lanes, _DEPTH)
    sums = reserve_matrix(frame, _HEIGHT, full)

    blocks = (depth + (_DEPTH - 1)) // _DEPTH
    with k.loop(blocks) as block, _runs(k, 0, width, _WIDTH) as (left, across):
        top = block * depth // blocks
        steps = (block + 1) * depth // blocks - top
        words = (steps + (word - 1)) // word
        b.stage(top, steps, left, across)
        with _runs(k, first, last, _HEIGHT) as (row, rows):
            a.stage(top, steps, row, rows)
            with _runs(k, 0, words, lanes) as (step, count):
                square = Matrix(a.panel(0).row(step), _HEIGHT)
                transpose(k, square, count, rows, Matrix(flipped.words + step, flipped.stride))
            with _runs(k, 0, across, full) as (column, count):
                panel = Panel(b.panel(column).words, words, k.target.tile_vectors)
                multiply(k, dtype, flipped, rows, panel, sums)
                with k.loop(rows) as r:
                    for i in k.vectors(count if width % full else full):
                        share = sums.row(r).cast(sum_type(dtype))[i].to("f32")
                        if dtype != "f32":
                            share *= a.units[r] * b.units[i + column]
                        out[i + ((row + r) * width + left + column)] += share


class _Columns:
    """A block of a batch's matrix, in panels. In int16, each column has a unit of its own."""

    def __init__(self, frame: Frame, x: Tensor, most: int, full: int, dtype: str) -> None:
        self._k, self._full, self._dtype = frame.k, full, dtype
        self._source, room = Matrix(frame.memory[x], fixed(x.shape[1])), -(-most // full) * full
        self._words, self.units = frame.reserve(_DEPTH * room), frame.reserve(room)

    def panel(self, column: Count) -> Matrix:
        return Matrix(self._words + column * _DEPTH, self._full)

    def stage(self, top: Value, steps: Value, left: Value, across: Value) -> None:
        k = self._k
        with _runs(k, 0, across, self._full) as (column, count):
            panel, start = self.panel(column), self._source.row(top) + (left + column)

            def copy(width: Count) -> None:
                with k.loop(steps) as step:
                    for i in k.vectors(0 if isinstance(width, int) else self._full):
                        panel.row(step)[i] = k.zeros()  # Stale memory might hold slow subnormals.
                    for i in k.vectors(width):
                        panel.row(step)[i] = (start + step * self._source.stride)[i]

            with k.when(count.equals(self._full)):
                copy(self._full)
            with k.when(count < self._full):
                copy(count)
            if self._dtype != "f32":
                with k.loop(0, count, k.target.lanes) as offset:
                    vector = Matrix(panel.words + offset, panel.stride)
                    self.units[k.ramp(column + offset)] = quantise_columns(k, vector, steps)


@contextmanager
def _runs(k: Kernel, start: Count, stop: Count, most: int) -> Iterator[tuple[Value, Value]]:
    """Loop over a range in runs, giving each one's start and length."""
    with k.loop(start, stop, most) as first:
        yield first, k.min(stop - first, most)
