"""Matrix products, and the compiler's packed and quantised forms of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import DTYPES, Array, Op, Type, op
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Elementwise, aligned_axis, broadcast, check_tensor
from graphrt.ops.numbers import promote

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.values import Value


class Product(Op):
    """Takes weights and rows. Its kernel is a template, with neighbouring ops fused in."""


@op("mul_mat")
class MulMat(Product):
    """`x @ w.swapaxes(-1, -2)`."""

    def infer(self, w: Tensor, x: Tensor) -> Type:
        if {w.dtype, x.dtype} != {"f32"} or min(w.ndim, x.ndim) < 2:
            raise GraphError("it takes f32 matrices, or stacks of them")
        if w.shape[-1] != x.shape[-1]:
            raise GraphError(f"the last axes must agree, but are {w.shape[-1]} and {x.shape[-1]}")
        return Type((*broadcast([w.shape[:-2], x.shape[:-2]]), x.shape[-2], w.shape[-2]), "f32")

    def follows(self, axis: int, w: Tensor, x: Tensor) -> tuple[int | None, int | None]:
        match axis - max(w.ndim, x.ndim):
            case -1:
                return w.ndim - 2, None
            case -2:
                return None, x.ndim - 2
            case stacked:
                return aligned_axis(w, stacked), aligned_axis(x, stacked)

    def reference(self, w: Array, x: Array) -> Any:
        return x @ w.swapaxes(-1, -2)


def word_size(dtype: str) -> int:
    """How many numbers share 32 bits. Product kernels move along the depth a word at a time."""
    return 4 // DTYPES[dtype].itemsize


@op("pack", version=None)
class Pack(Op):
    """Constant weights in the order that a kernel reads them: [panel, depth, column, word]."""

    width: int

    def infer(self, w: Tensor) -> Type:
        columns, depth = map(fixed, w.shape)
        word = word_size(w.dtype)
        return Type((-(-columns // self.width), depth // word, self.width, word), w.dtype)

    def reference(self, w: Array) -> Array:
        words = np.ascontiguousarray(w).view(np.uint32)
        if spare := -len(w) % self.width:
            words = np.pad(words, [(0, spare), (0, 0)])
        return words.reshape(-1, self.width, words.shape[1]).swapaxes(1, 2)[..., None].view(w.dtype)


@op("packed_mul_mat", version=None)
class PackedMulMat(Product):
    """`mul_mat` on packed weights. Integer sums are exact, and then rounded to f32."""

    columns: int

    def infer(self, panels: Tensor, x: Tensor) -> Type:
        return Type((*x.shape[:-1], self.columns), "f32")

    def reference(self, panels: Array, x: Array) -> Any:
        w = panels.swapaxes(1, 2).reshape(-1, x.shape[-1])[: self.columns]
        return x.astype(np.float64) @ w.T.astype(np.float64)


@op("quantize", version=None)
class Quantize(Elementwise):
    """`x * factor`, rounded to an integer type that the caller has made sure can hold it."""

    dtype: str

    def infer(self, x: Tensor, factor: Tensor) -> Type:
        return Type(super().infer(x, factor).shape, self.dtype)

    def reference(self, x: Array, factor: Array) -> Any:
        return np.rint(x * factor)

    def emit(self, k: Kernel, x: Value, factor: Value) -> Value:
        return k.rounded(x, factor).to(self.dtype)


def mul_mat(w: Tensor, x: Tensor) -> Tensor:
    """`x @ w.swapaxes(-1, -2)`: each row of `x` against each row of `w`. Stacks broadcast."""
    w, x = (check_tensor("mul_mat", each) for each in promote([w, x], ["f32"]))
    return MulMat()(w, x[None])[..., 0, :] if x.ndim == 1 else MulMat()(w, x)
