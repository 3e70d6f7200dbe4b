"""The kernel builder that ops and templates are handed: control flow plus vector arithmetic.

Functions are built from plain instructions, so object code needs no maths library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphrt.simd.builder import Builder
from graphrt.simd.values import Number, Value, llvm_type

# Adding this leaves no bits for a fraction, so the sum's low bits hold the rounded integer.
_ROUNDER = {"f32": 1.5 * 2**23, "f64": 1.5 * 2**52}
# Minimax fit of 2**x on [-0.5, 0.5]; relative error 9.2e-8.
_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967152039, 0.00132647461)
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
_TANH = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)
_LARGEST_ANGLE = 1e9  # Past this, an f64 remainder by pi has fewer bits than an f32.


class Kernel(Builder):
    def fma(self, a: Number, b: Number, c: Number) -> Value:
        """`a * b + c`, rounded once where the hardware can."""
        return self.overloaded("llvm.fmuladd", a, b, c)

    def sqrt(self, x: Value) -> Value:
        return self.overloaded("llvm.sqrt", x)

    def maximum(self, a: Value, b: Value) -> Value:
        """The larger, or NaN if either is."""
        return self.select(a.differs(a), a, self.max(a, b))

    def minimum(self, a: Value, b: Value) -> Value:
        """The smaller, or NaN if either is."""
        return self.select(a.differs(a), a, self.min(a, b))

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Horner's rule; the constant term comes first."""
        total = self.typed(coefficients[-1], x.dtype)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def rounded(self, x: Value, factor: Number, offset: int = 0) -> Value:
        """An i32 whose low 22 bits are `x * factor + offset`, rounded to nearest."""
        return self.fma(x, factor, _ROUNDER["f32"] + offset).bits("i32")

    def nearest(self, x: Value) -> Value:
        """The nearest whole number, for |x| < 2**22."""
        return x + _ROUNDER["f32"] - _ROUNDER["f32"]

    def floor(self, x: Value) -> Value:
        shift = _ROUNDER[x.dtype] / 1.5  # From here up, every float is whole.
        signed = self.select(x < 0, self.typed(-shift, x.dtype), shift)
        nearest = self.select(abs(x) < shift, x + signed - signed, x)
        return self.select(nearest > x, nearest - 1, nearest)

    def exp(self, x: Value) -> Value:
        """Within 3 ulp."""
        x = self.min(89, self.max(-104, x))
        shifted = self.fma(x, 1 / math.log(2), _ROUNDER["f32"])
        whole = shifted - _ROUNDER["f32"]
        # ln 2 in two parts: the first has few bits, so its product is exact.
        rest = self.fma(whole, 0.693359375 - math.log(2), self.fma(whole, -0.693359375, x))
        power = self.polynomial(rest, [c / math.log(2) ** n for n, c in enumerate(_EXP2)])
        # Two factors reach both infinity and the subnormals, which one exponent field cannot.
        exponent = (shifted.bits("i32") << 10) >> 10
        for part in (exponent >> 1, exponent - (exponent >> 1)):
            power *= ((part + 127) << 23).bits("f32")
        return power

    def decay(self, x: Value) -> Value:
        """`exp` for x <= 0, in fewer steps: within 1.2e-7 of it, and 0 below -88."""
        x = self.max(-127, x * (1 / math.log(2)))
        shifted = x + (_ROUNDER["f32"] + 127)
        fraction = x - (shifted - (_ROUNDER["f32"] + 127))
        return self.polynomial(fraction, _EXP2) * (shifted.bits("i32") << 23).bits("f32")

    def tanh(self, x: Value) -> Value:
        falling = self.decay(abs(x) * -2)
        far = (1 - falling) / (1 + falling)  # Cancels near zero, where the series is exact.
        near = x * self.polynomial(x * x, _TANH)
        return self.select(abs(x) < 0.25, near, self.select(x < 0, -far, far))

    def log(self, x: Value) -> Value:
        """In f64, so that the logarithm of a power of two rounds as NumPy's does."""
        bits = x.to("f64").bits("i64")
        exponent = (bits - self.typed(math.sqrt(0.5), "f64").bits("i64")) >> 52
        mantissa = (bits - (exponent << 52)).bits("f64")  # Between sqrt(1/2) and sqrt(2).
        ratio = (mantissa - 1) / (mantissa + 1)
        series = ratio * self.polynomial(ratio * ratio, [2 / n for n in range(1, 16, 2)])
        result = self.fma(exponent.to("i32").to("f64"), math.log(2), series).to("f32")
        special = self.select(x.equals(0), -math.inf, self.select(x < 0, math.nan, x))
        return self.select((x > 0) & (x < math.inf), result, special)

    def sin(self, x: Value, quarter_turns: int = 0) -> Value:
        """The sine of `x + quarter_turns * pi / 2`; NaN past 1e9, where it would be a guess."""
        turns = self.fma(x.to("f64"), 1 / math.pi, quarter_turns / 2)
        shifted = turns + _ROUNDER["f64"]
        angle = (turns - (shifted - _ROUNDER["f64"])) * math.pi
        sine = (angle * self.polynomial(angle * angle, _SINE)).to("f32")
        signed = (sine.bits("i32") ^ (shifted.bits("i64").to("i32") << 31)).bits("f32")
        return self.select(abs(x) <= _LARGEST_ANGLE, signed, math.nan)

    def widen(self, x: Value) -> Value:
        """f16 or bf16 as f32."""
        bits = x.bits("i16").to("i32")
        if x.dtype == "bf16":
            return (bits << 16).bits("f32")
        if self.target.widens_halves:
            half = self.ir.bitcast(x.ir, llvm_type("half", x.lanes))
            return x.like(self.ir.fpext(half, llvm_type("f32", x.lanes)), "f32")
        magnitude = (bits & 0x7FFF) << 13
        finite = (magnitude.bits("f32") * 2.0**112).bits("i32")  # Rebiases, subnormals too.
        unsigned = self.select(magnitude < 0x0F800000, finite, magnitude | 0x7F800000)
        return (unsigned | ((bits >> 15) << 31)).bits("f32")

    def dot(self, dtype: str, total: Value, a: Value, b: Value) -> Value:
        """Add to each 32-bit lane of `total` the products of the `dtype` numbers in that lane.

        Sums are exact. Those in `b` are always signed, and signed bytes are never -128.
        """
        if dtype == "f32":
            return self.fma(a, b, total)
        held, dot = "u8" if dtype == "u4" else dtype, self.target.dots.get(dtype)
        a, b = a.bits(held), b.bits(held)
        if dot is None:
            (a0, a1), (b0, b1) = ([half.to("i32") for half in x.unzip()] for x in (a, b))
            return total + a0 * b0 + a1 * b1
        match dot.does:
            case "accumulate":
                return self.intrinsic(dot.intrinsic, "i32", total.lanes, total, a, b)
            case "multiply":
                return total + self.intrinsic(dot.intrinsic, "i32", total.lanes, a, b)
            case "halves":  # See `exact_dots`; `summed` adds the halves.
                sums = self.intrinsic(dot.intrinsic, "i16", 2 * total.lanes, a, b)
                return (total.bits("i16") + sums).bits("i32")
            case "widen":  # Two products of bytes fit in 16 bits, so the words' halves add first.
                a0, a1, b0, b1 = (
                    h.bits("i8").to("i16") for x in (a, b) for h in x.bits("i16").unzip()
                )
                return total + self.intrinsic(dot.intrinsic, "i32", total.lanes, a0 * b0 + a1 * b1)

    def exact_dots(self, dtype: str, largest: int) -> int | None:
        """How many calls of `dot` may come before `summed`, if there is a limit.

        `largest` bounds the unsigned factor.
        """
        return 32767 // (2 * 128 * largest) if dtype == "u4" else None

    def summed(self, dtype: str, total: Value, factor: int = 1) -> Value:
        """A multiple of what calls of `dot` have added up."""
        if dtype != "u4":
            return total if factor == 1 else total * factor
        return self.dot("i16", self.zeros("i32"), total, self.zeros("i32") + 0x10001 * factor)

    def hadamard(self, vectors: Sequence[Value], least_gap: int = 1) -> list[Value]:
        """The Walsh-Hadamard transform of vectors laid end to end, less its narrowest stages."""
        vectors, lanes = list(vectors), range(self.target.lanes)
        for gap in (
            1 << bit for bit in range(least_gap.bit_length() - 1, len(lanes).bit_length() - 1)
        ):
            signs = self.vector([-1 if lane & gap else 1 for lane in lanes], "f32")
            vectors = [self.fma(v, signs, v.shuffle([n ^ gap for n in lanes])) for v in vectors]
        for gap in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
            partners = (vectors[n ^ gap] for n in range(len(vectors)))
            pairs = enumerate(zip(vectors, partners, strict=True))
            vectors = [other - own if n & gap else own + other for n, (own, other) in pairs]
        return vectors

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """A byte from a table of sixteen, for each byte of `codes`."""
        if self.target.lookup and codes.lanes == 4 * self.module.target.lanes:
            entries = self.vector([*table] * (codes.lanes // 16), "i8")
            return self.intrinsic(self.target.lookup, "i8", codes.lanes, entries, codes)
        choices = [self.typed(entry, "i8") for entry in table]
        for bit in (1, 2, 4, 8):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [self.select((codes & bit).equals(0), low, high) for low, high in pairs]
        return choices[0]

    def join(self, vectors: Sequence[Value]) -> Value:
        """A power of two of vectors, end to end."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = self.join(vectors[: len(vectors) // 2]), self.join(vectors[len(vectors) // 2 :])
        return low.shuffle(range(2 * low.lanes), high)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Flip each square that the vectors hold side by side.

        Moves within 128 bits are the cheap ones, so squares of four go first, and then their grid.
        """
        fours = [_interleaved(rows[first : first + 4], 1) for first in range(0, len(rows), 4)]
        grids = [_interleaved(same, 4) for same in zip(*fours, strict=True)]
        return [row for same in zip(*grids, strict=True) for row in same]


def _interleaved(rows: Sequence[Value], unit: int) -> list[Value]:
    """Flip squares whose elements are `unit` lanes each, by interleaving halves."""
    count, side, half, rows = rows[0].lanes // unit, len(rows), len(rows) // 2, list(rows)
    low = [n - n % side + n % side // 2 + count * (n % 2) for n in range(count)]
    orders = [[(n + skip) * unit + lane for n in low for lane in range(unit)] for skip in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle(order, b) for a, b in pairs for order in orders]
    return rows
