"""Lay a product's operands out for the tile loops. Whatever is fused into them runs here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graphrt.codegen.frame import Frame
from graphrt.codegen.tiles import Matrix, Panel, multiply, transpose
from graphrt.graph.sizes import Dim
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Position
from graphrt.ops.packed import word_size
from graphrt.ops.views import Permute
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Count, Index, Pointer, Value


def round_up(count: Count, multiple: int) -> Count:
    return (count + (multiple - 1)) // multiple * multiple


def reserve_matrix(frame: Frame, rows: int, width: Dim) -> Matrix:
    """Private rows, each a whole number of vectors."""
    lanes = frame.k.target.lanes
    return Matrix(frame.reserve(rows * (width + lanes)), round_up(frame.size(width), lanes))


def stage_rows(
    frame: Frame, x: Tensor, stack: Position, first: Count, count: Count, out: Matrix
) -> None:
    with frame.k.loop(count) as r:
        frame.row(x, (*stack, first + r)).keep(out.row(r))


def step_for(k: Kernel, squares: Value) -> Value:
    """The unit in which a row with this sum of squares has length 32,000.

    No element of such a row leaves int16 and, by Cauchy-Schwarz, no product of two leaves int32.
    """
    return k.sqrt(squares + 1e-30) * (1 / 32000)


def quantise_rows(k: Kernel, rows: Matrix, count: Count, width: Count, steps: Pointer) -> None:
    """Turn rows into int16, in place. `steps` holds their sums of squares, and then their units."""
    for r in k.vectors(count):
        steps[r] = step_for(k, steps[r])
    with k.loop(count) as row:
        # What rounding takes from one vector is carried to the next. Otherwise thousands of tiny
        # softmax weights would all round to nothing, though together they matter.
        factor, carry = 1 / steps[row], k.var(k.zeros())
        with k.loop(0, width, k.target.lanes) as first:
            exact = k.fma(rows.row(row)[k.ramp(first)], factor, carry.value)
            carry.value = exact - k.nearest(exact)
            rows.row(row).cast("i16")[k.ramp(first)] = k.rounded(exact, 1).to("i16")


class Panels:
    """Up to `capacity` rows of a product's first operand, as the columns of panels."""

    def __init__(self, frame: Frame, w: Tensor, capacity: Dim, dtype: str = "f32") -> None:
        self.frame, self.w, self.dtype = frame, w, dtype
        lanes, depth = frame.k.target.lanes, w.shape[-1]
        self.depth = frame.size(depth)
        self._words = frame.reserve((capacity + lanes) * (depth + lanes))
        self._steps = None if dtype == "f32" else frame.reserve(capacity + lanes)
        self._rows = reserve_matrix(frame, lanes, depth) if runs_along_depth(frame, w) else None

    @contextmanager
    def each(self, start: Count, stop: Count, end: Count) -> Iterator[tuple[Value, Value, Panel]]:
        """Loop over the panels that hold columns `start` to `stop`, of `end` that are staged.

        Gives each one's first column and its number of columns.
        """
        k = self.frame.k
        with k.loop(start, stop, k.target.panel_width) as column:
            width = k.min(end - column, k.target.panel_width)
            words = self._words + column * round_up(self.depth, k.target.lanes)
            vectors = round_up(width, k.target.lanes) // k.target.lanes
            yield column, width, Panel(words, self.depth, vectors)

    def stage(self, stack: Position, first: Count, count: Count) -> None:
        frame, k, lanes = self.frame, self.frame.k, self.frame.k.target.lanes
        with self.each(0, count, count) as (column, width, panel):
            out = Matrix(panel.words, panel.vectors * lanes)
            if self._rows:
                with k.loop(0, width, lanes) as offset:
                    rows = k.min(width - offset, lanes)
                    stage_rows(frame, self.w, stack, first + column + offset, rows, self._rows)
                    transpose(
                        k, self._rows, rows, self.depth, Matrix(out.words + offset, out.stride)
                    )
            else:
                with k.loop(self.depth) as step:
                    for i in k.vectors(width):
                        out.row(step)[i] = frame.read(self.w, (*stack, i + (first + column), step))

            if self._steps:
                with k.loop(0, width, lanes) as offset:
                    columns = Matrix(out.words + offset, out.stride)
                    self._steps[k.ramp(column + offset)] = quantise_columns(k, columns, self.depth)

    def multiply(
        self, rows: Matrix, count: Count, panel: Panel, out: Matrix, depth: tuple[Count, Count]
    ) -> None:
        """Rows against one panel, over a range of the panel's depth that starts on a word."""
        k, word = self.frame.k, word_size(self.dtype)
        start, stop = depth[0] // word, (depth[1] + (word - 1)) // word
        words = panel.words + start * panel.vectors * k.target.lanes
        part = Panel(words, stop - start, panel.vectors)
        multiply(k, self.dtype, rows, count, part, out)

    def sum_at(self, sums: Pointer, index: Index, column: Index) -> Value:
        """A result of `multiply`, as f32."""
        return (
            sums.cast("i32")[index].to("f32") * self._steps[column] if self._steps else sums[index]
        )


def runs_along_depth(frame: Frame, w: Tensor) -> bool:
    """Whether the depth is likely the contiguous axis in memory. A wrong guess is only slow."""
    tensor, axis = w, -1
    while tensor not in frame.operands and tensor.inputs:
        if isinstance(tensor.op, Permute) and -axis <= tensor.ndim:
            axis = tensor.op.axes[axis] - tensor.ndim
        tensor = max(tensor.inputs, key=lambda operand: operand.ndim)
    return axis == -1


def quantise_columns(k: Kernel, columns: Matrix, depth: Count) -> Value:
    """Turn one vector of a panel's columns into words of int16, in place; returns their units."""
    lanes = k.ramp(0)

    def pair(first: Value) -> list[Value]:
        last = columns.row(k.min(first + 1, depth - 1))[lanes]
        return [columns.row(first)[lanes], k.select(first + 1 < depth, last, 0)]

    squares = [k.var(k.zeros()), k.var(k.zeros())]
    with k.loop(0, depth, 2) as first:
        for total, x in zip(squares, pair(first), strict=True):
            total.value = k.fma(x, x, total.value)
    step = step_for(k, squares[0].value + squares[1].value)
    factor = 1 / step
    with k.loop(0, depth, 2) as first:
        low, high = (k.rounded(x, factor) for x in pair(first))
        columns.row(first // 2)[lanes] = ((low & 0xFFFF) | (high << 16)).bits("f32")
    return step
