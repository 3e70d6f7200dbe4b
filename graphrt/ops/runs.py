"""int8 for x86 without VNNI, whose only product of bytes gives 16-bit sums of pairs.

A row is cut into equal spans, and a run is the same pair from each. Scales are chosen so that a
run's sum fits in 16 bits, so the kernel need only widen once for each. Weights are the unsigned
factor, raised by LIFT, and a row carries what each of its runs must start from to undo that.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.graph.op import Array, Type, op
from graphrt.graph.sizes import Dim, fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import RowOp
from graphrt.ops.packed import TINY, PackedMulMat

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Row
    from graphrt.simd.values import Value

SPANS = 8
# Weights get the larger share of the bits, as their errors do not average out over tokens.
LIFT, _WEIGHTS_RUN = 120, 200
_ROUNDING = math.sqrt(2 * SPANS) / 2 + 0.01  # The most that it adds to a run's length.


@op("run_step", version=None)
class RunStep(RowOp):
    """The unit in which a row's elements, the sums of its pairs, and its runs are small enough."""

    largest: int
    largest_pair: float
    longest_run: float

    def infer(self, x: Tensor) -> Type:
        return Type((*x.shape[:-1], 1), "f32")

    def reference(self, x: Array) -> Any:
        size = abs(x).max(axis=-1, keepdims=True) + np.float32(TINY)
        runs = (x / size).reshape(*x.shape[:-1], SPANS, x.shape[-1] // SPANS // 2, 2)
        pair = abs(runs[..., 0] + runs[..., 1]).max(axis=(-2, -1))
        length = np.sqrt(np.einsum("...srp,...srp->...r", runs, runs).max(axis=-1))
        share = np.maximum(pair / self.largest_pair, length / self.longest_run)[..., None]
        return size * np.maximum(share, 1 / self.largest) + TINY

    def emit(self, k: Kernel, x: Row) -> Value:
        size, span = x.magnitude() + TINY, x.size // SPANS
        factor = 1 / size  # Or squares could vanish, or overflow.
        pair, squares = k.var(k.zeros()), k.var(k.zeros())
        partners = [lane ^ 1 for lane in range(k.target.lanes)]
        for i in k.vectors(span):
            parts = [x[i + n * span] * factor for n in range(SPANS)]
            sums = (abs(part + part.shuffle(partners)) for part in parts)
            pair.value = k.max(pair.value, functools.reduce(k.max, sums))
            total = functools.reduce(lambda total, part: k.fma(part, part, total), parts, k.zeros())
            squares.value = k.max(squares.value, total + total.shuffle(partners))
        share = k.max(
            pair.value.across(k.max) * (1 / self.largest_pair),
            k.sqrt(squares.value.across(k.max)) * (1 / self.longest_run),
        )
        return size * k.max(share, 1 / self.largest) + TINY


# A pair's sum, lift and all, must not saturate. By Cauchy-Schwarz, a run's sum is at most the
# product of the two runs' lengths.
WEIGHT_STEP = RunStep(LIFT, 2 * LIFT, _WEIGHTS_RUN - _ROUNDING)
ROW_STEP = RunStep(127, 32767 // (2 * LIFT) - 1.01, 32767 / _WEIGHTS_RUN - _ROUNDING)


@op("run_rows", version=None)
class RunRows(RowOp):
    """Words that hold a row's bytes, and then each run's 16-bit start."""

    rereads = False

    def infer(self, x: Tensor) -> Type:
        words = fixed(x.shape[-1]) // 4
        return Type((*x.shape[:-1], words + words // SPANS), "i32")

    def reference(self, x: Array) -> Any:
        runs = x.reshape(*x.shape[:-1], SPANS, x.shape[-1] // SPANS // 2, 2)
        starts = (runs.sum(axis=(-3, -1), dtype=np.int32) * -LIFT).astype(np.int16)
        parts = [np.ascontiguousarray(part).view(np.int32) for part in (x, starts)]
        return np.concatenate(parts, axis=-1)

    def emit(self, k: Kernel, x: Row) -> Row:
        span = x.size // SPANS
        row = x.resized((x.size + span) // 4, "i32")
        out, totals = row.reserve(), x.reserve(span, "i16")
        numbers = x.keep(out.cast("i8"))
        with k.widened(2):
            for i in k.vectors(span):
                parts = (numbers[i + n * span].to("i16") for n in range(SPANS))
                totals[i] = functools.reduce(operator.add, parts)
        for i in k.vectors(span // 2):
            both = totals.cast("i32")[i]
            (out + x.size // 4).cast("i16")[i] = ((both + (both >> 16)) * -LIFT).to("i16")
        return row.held_in(out)


@op("run_mul_mat", version=None)
class RunMulMat(PackedMulMat):
    """`mul_mat` of lifted weights and `run_rows`."""

    def depth(self, panels: Tensor, x: Tensor) -> Dim:  # type: ignore[override]
        return panels.shape[1] * 4

    def reference(self, panels: Array, x: Array) -> Any:
        numbers = np.ascontiguousarray(x[..., : panels.shape[1]]).view(np.int8)
        return super().reference(panels.astype(np.int16) - LIFT, numbers)
