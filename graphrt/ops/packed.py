"""The compiler's own forms of a product: packed weights, and rows made ready for integers."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from graphrt.graph.op import DTYPES, Array, Op, Type, op
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Elementwise, RowOp
from graphrt.ops.products import SharedProduct

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Row
    from graphrt.simd.values import Value

ZERO_POINTS = {"u8": 128}
TINY = 2.0**-126  # Squares below this may vanish from an f32 sum.


def word_size(dtype: str) -> int:
    """How many numbers share 32 bits. Product kernels move along a row a word at a time."""
    return 4 // DTYPES[dtype].itemsize


@op("pack", version=None)
class Pack(Op):
    """Constant weights in the order that a kernel reads them: [panel, depth, column, word]."""

    width: int
    word: int

    def infer(self, w: Tensor) -> Type:
        columns, depth = map(fixed, w.shape)
        return Type((-(-columns // self.width), depth // self.word, self.width, self.word), w.dtype)

    def reference(self, w: Array) -> Array:
        words = np.ascontiguousarray(w).view(f"u{self.word * w.itemsize}")
        if spare := -len(w) % self.width:
            words = np.pad(words, [(0, spare), (0, 0)])
        return words.reshape(-1, self.width, words.shape[1]).swapaxes(1, 2)[..., None].view(w.dtype)


@op("packed_mul_mat", version=None)
class PackedMulMat(SharedProduct):
    """`mul_mat` on packed weights. Integers give exact sums, modulo 2**32."""

    columns: int

    def infer(self, panels: Tensor, x: Tensor) -> Type:
        return Type((*x.shape[:-1], self.columns), "f32" if x.dtype == "f32" else "i32")

    def reference(self, panels: Array, x: Array) -> Any:
        sums = x.astype(np.float64) @ self.unpacked(panels).T.astype(np.float64)
        return sums if x.dtype == np.float32 else sums.astype(np.int64)

    def unpacked(self, panels: Array) -> Array:
        return panels.swapaxes(1, 2).reshape(len(panels) * panels.shape[2], -1)[: self.columns]


@op("paired_mul_mat", version=None)
class PairedMulMat(PackedMulMat):
    """Trades multiplications for additions, by Winograd's identity of 1968:

        x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

    Here 0 and 1 are the halves of a row. This op gives the first term, for the first PAIRED of
    every PAIRED + 1 vectors of columns, which keeps two multipliers and two adders all busy. The
    others are each one `half_product`. The sums in brackets must fit in int16.
    """

    lanes: int
    PAIRED: ClassVar[int] = 2

    def paired_columns(self) -> Array:
        return np.arange(self.columns) // self.lanes % (self.PAIRED + 1) < self.PAIRED

    def reference(self, panels: Array, x: Array) -> Any:
        of_rows, of_columns = map(HalfProduct().reference, (x, self.unpacked(panels)))
        return super().reference(panels, x) + (of_rows + of_columns.T[0]) * self.paired_columns()


@op("half_product", version=None)
class HalfProduct(RowOp):
    """The dot product of each integer row's two halves."""

    rereads = False

    def infer(self, x: Tensor) -> Type:
        return Type((*x.shape[:-1], 1), "i32")

    def reference(self, x: Array) -> Any:
        return np.einsum("...i,...i", *np.split(x, 2, axis=-1), dtype=np.int64)[..., None]

    def emit(self, k: Kernel, x: Row) -> Value:
        half = x.size // 2
        terms = replace(x, size=half, at=lambda i: x[i].to("i32") * x[i + half].to("i32"))
        return terms.fold(operator.add, k.typed(0, "i32"))


@op("quantize", version=None)
class Quantize(Elementwise):
    """`x * factor`, rounded to an integer type that the caller has made sure can hold it."""

    dtype: str
    arity = 2

    def infer(self, x: Tensor, factor: Tensor) -> Type:
        return Type(super().infer(x, factor).shape, self.dtype)

    def reference(self, x: Array, factor: Array) -> Any:
        scaled = np.rint(x * factor)
        return scaled + ZERO_POINTS[self.dtype] if self.dtype in ZERO_POINTS else scaled

    def emit(self, k: Kernel, x: Value, factor: Value) -> Value:
        return k.rounded(x, factor, ZERO_POINTS.get(self.dtype, 0)).to(self.dtype)


@op("row_total", version=None)
class RowTotal(Op):
    """The sum of each row of constant integers."""

    def infer(self, w: Tensor) -> Type:
        return Type(w.shape[:-1], "i32")

    def reference(self, w: Array) -> Any:
        return w.sum(axis=-1, dtype=np.int32)


@op("magnitude", version=None)
class Magnitude(RowOp):
    """Each row's largest absolute value."""

    rereads = False

    def infer(self, x: Tensor) -> Type:
        return Type((*x.shape[:-1], 1), "f32")

    def reference(self, x: Array) -> Any:
        return np.maximum(x.max(axis=-1, keepdims=True), -x.min(axis=-1, keepdims=True))

    def emit(self, k: Kernel, x: Row) -> Value:
        return x.magnitude()


@op("hadamard", version=None)
class Hadamard(RowOp):
    """The unnormalised Walsh-Hadamard transform of each run of `size` elements.

    It mixes only those that are a multiple of `gap` apart.
    """

    size: int
    gap: int
    rereads = False

    @property
    def points(self) -> int:
        return self.size // self.gap

    def reference(self, x: Array) -> Any:
        doubling = [np.array([[1, 1], [1, -1]], np.float32)] * (self.points.bit_length() - 1)
        matrix = functools.reduce(np.kron, doubling)
        if self.gap == 1:  # One large product is far faster than a stack of tiny ones.
            return (x.reshape(-1, self.size) @ matrix).reshape(x.shape)
        return (matrix @ x.reshape(-1, self.points, self.gap)).reshape(x.shape)

    def emit(self, k: Kernel, x: Row) -> Row:
        out = x.reserve()
        with k.loop(0, x.size, self.size) as start:
            places = [k.ramp(start + offset) for offset in range(0, self.size, k.target.lanes)]
            mixed = k.hadamard([x[place] for place in places], self.gap)
            for place, vector in zip(places, mixed, strict=True):
                out[place] = vector
        return x.held_in(out)
