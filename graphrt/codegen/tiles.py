"""The innermost loops of every product, written once and shared by all kernels of a program.

They see only 32-bit words, each holding one f32 or several integers along the depth. A panel
holds the right-hand matrix a word of depth at a time: for each, one to a few vectors of columns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from graphrt.simd.kernel import Kernel
from graphrt.simd.values import BITS, Count, Pointer, Ramp, Value, Variable


class Matrix(NamedTuple):
    words: Pointer
    stride: Count

    def row(self, number: Count) -> Pointer:
        return self.words + number * self.stride


class Panel(NamedTuple):
    words: Pointer
    depth: Count
    vectors: Count
    paired: int = 0  # How many of the vectors go by `PairedMulMat`'s identity.
    unsigned: bool = False  # Whether it is the factor that `dot` takes first, in place of the rows.

    @property
    def spans(self) -> int:
        """How many runs of the depth a tile goes along, side by side."""
        return 2 if self.paired else 1

    def step_bytes(self, k: Kernel) -> Count:
        return BITS[self.words.dtype] // 8 * k.target.lanes * self.vectors


class Prefetch(NamedTuple):
    start: Pointer
    pace: Count  # Bytes per step of depth.


def sum_type(dtype: str) -> str:
    return "f32" if dtype == "f32" else "i32"


def multiply(
    k: Kernel,
    dtype: str,
    a: Matrix,
    rows: Count,
    panel: Panel,
    out: Matrix,
    prefetch: Prefetch | None = None,
    tile: Callable[..., None] | None = None,
) -> None:
    """Write `a @ panel`, for `rows` rows, to `out`. A `tile` of one's own is known by its `str`."""
    fixed = panel.vectors if isinstance(panel.vectors, int) else None
    widths = [fixed] if fixed else range(1, k.target.tile_vectors + 1)

    def body(k: Kernel, *arguments: Any) -> None:
        a, a_stride, rows, words, depth, vectors, out, out_stride, *ahead = arguments
        tallest = k.target.tile_rows
        with k.loop(0, rows, tallest) as top:
            for height in k.cases(k.min(rows - top, tallest), range(1, tallest + 1)):
                for width in k.cases(fixed or vectors, widths):
                    (tile or _tile)(
                        k,
                        dtype,
                        [a + (top + r) * a_stride for r in range(height)],
                        Panel(words, depth, width, panel.paired),
                        [out + (top + r) * out_stride for r in range(height)],
                        Prefetch(*ahead) if ahead else None,
                    )

    parameters = ["i32*", "i64", "i64", f"{panel.words.dtype}*", "i64", "i64", "i32*", "i64"]
    parameters += ["u8*", "i64"] if prefetch else []
    variant = [dtype, panel.words.dtype, fixed or "any", panel.paired, *["ahead"] * bool(prefetch)]
    name = "_".join(map(str, ["multiply", *variant, *[tile] * bool(tile)]))
    k.call(k.module.define(name, parameters, body), *a, rows, *panel[:3], *out, *(prefetch or ()))


def _tile(
    k: Kernel,
    dtype: str,
    rows: list[Pointer],
    panel: Panel,
    out: list[Pointer],
    prefetch: Prefetch | None,
) -> None:
    """One block of sums that stays in registers for the whole depth."""
    assert isinstance(panel.vectors, int)
    sums = [[k.var(k.zeros(sum_type(dtype))) for _ in range(panel.vectors)] for _ in rows]
    accumulate(k, dtype, rows, panel, sums, prefetch)
    for row, totals in zip(out, sums, strict=True):
        for vector, total in enumerate(totals):
            row[Ramp(k, vector * k.target.lanes)] = total.value.bits("i32")


def accumulate(
    k: Kernel,
    dtype: str,
    rows: list[Pointer],
    panel: Panel,
    sums: list[list[Variable]],
    prefetch: Prefetch | None = None,
) -> None:
    """Add each row's products with the panel's columns to its sums."""
    assert isinstance(panel.vectors, int)
    width = panel.vectors * k.target.lanes
    columns = [Ramp(k, first) for first in range(0, width, k.target.lanes)]

    def weights_at(step: Value) -> list[Value]:
        weights = [(panel.words + step * width)[column] for column in columns]
        halved = panel.words.dtype == "i16"  # Byte weights for 16-bit rows.
        return [weight.bits("i8").to("i16") for weight in weights] if halved else weights

    spans, step_bytes = panel.spans, panel.step_bytes(k)
    with k.loop(length := panel.depth // spans) as first:
        steps = [first + span * length for span in range(spans)]
        # Loaded once and used by every row, so arithmetic outweighs memory traffic.
        weights = list(zip(*map(weights_at, steps), strict=True))
        if prefetch:
            turn = first
            if spans == 1 and len(rows) < k.target.tile_rows - 1:
                # Memory gives two streams more than one, and a low tile has time to spare for that.
                turn = first % 2 * (length // 2) + first // 2
            for span in range(spans):
                offset: Count = span * length * step_bytes + turn * prefetch.pace
                (prefetch.start + offset).prefetch()
        for row, totals in zip(rows, sums, strict=True):
            words = [row.cast(sum_type(dtype))[step].splat(k.target.lanes) for step in steps]
            for vector, (total, ws) in enumerate(zip(totals, weights, strict=True)):
                factors = list(zip(words, ws, strict=True))
                if vector < panel.paired:
                    (x0, w0), (x1, w1) = ([v.bits(dtype) for v in pair] for pair in factors)
                    factors = [(x0 + w1, x1 + w0)]
                for a, b in factors:
                    total.value = k.dot(dtype, total.value, *((b, a) if panel.unsigned else (a, b)))


def transpose(k: Kernel, source: Matrix, rows: Count, columns: Count, out: Matrix) -> None:
    """Flip up to one vector's worth of rows. Both sides must have room for whole vectors."""

    def body(k: Kernel, *arguments: Any) -> None:
        source, source_stride, rows, columns, out, out_stride = arguments
        lanes = k.target.lanes
        # The last row stands in for missing ones: stale memory might hold slow subnormals.
        starts = [source + k.min(r, rows - 1) * source_stride for r in range(lanes)]
        with k.loop(0, columns, lanes) as first:
            for r, vector in enumerate(k.transpose([start[Ramp(k, first)] for start in starts])):
                out[Ramp(k, (first + r) * out_stride)] = vector

    parameters = ["f32*", "i64", "i64", "i64", "f32*", "i64"]
    k.call(k.module.define("transpose", parameters, body), *source, rows, columns, *out)
