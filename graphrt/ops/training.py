"""What only training needs: sums over a whole batch, and noise that can be made again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.graph.op import Array, Op, Type, Varies, op
from graphrt.graph.sizes import Shape, fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Indexed, Position, Scope
from graphrt.ops.lookups import ScatterRows
from graphrt.ops.products import SharedProduct

if TYPE_CHECKING:
    from graphrt.simd.values import Value

_GOLDEN = 0x9E3779B9 - 2**32  # Steps of this spread evenly round the 32-bit numbers.


@dataclass(frozen=True)
class Total(Op):
    """An output of fixed shape that all sequences add to. Its meaning is one sequence's share."""

    varies = Varies.BY_SEQUENCE
    number: int  # Keeps equal ones apart, as each has memory of its own.

    @property
    def code_recipe(self) -> str:
        return replace(self, number=0).recipe


@op("total", version=None)
class TotalOf(Total):
    def infer(self, x: Tensor) -> Type:
        return Type(tuple(map(fixed, x.shape)), x.dtype)

    def reference(self, x: Array) -> Array:
        return x


@op("total_product", version=None)
class TotalProduct(Total):
    """`a.T @ b`. The rows of all sequences make one long sum."""

    dtype: str = "f32"  # In i16, each column is rounded as it is staged, a run of rows at a time.
    family = "product"

    def infer(self, a: Tensor, b: Tensor) -> Type:
        return Type((fixed(a.shape[1]), fixed(b.shape[1])), "f32")

    def reference(self, a: Array, b: Array) -> Any:
        return a.T @ b


@op("rounded_mul_mat", version=None)
class RoundedMulMat(SharedProduct):
    """Of int16 rows, with f32 weights that change between runs and are rounded as they are read."""

    def infer(self, w: Tensor, x: Tensor) -> Type:
        return Type((*x.shape[:-1], w.shape[0]), "f32")

    def reference(self, w: Array, x: Array) -> Any:
        return x.astype(np.float64) @ w.T


@op("total_rows", version=None)
class TotalRows(Total):
    """`scatter_rows` into a matrix, touching only the rows that have been looked up."""

    size: int

    def infer(self, rows: Tensor, ids: Tensor) -> Type:
        return Type((self.size, fixed(rows.shape[-1])), "f32")

    def reference(self, rows: Array, ids: Array) -> Array:
        return ScatterRows(self.size).reference(rows, ids)


@op("noise", version=None)
class Noise(Indexed):
    """Uniform i32s: a hash of a seed, a site and the position, so no state is kept or shared."""

    shape: Shape
    free = True

    def infer(self, seed: Tensor, site: Tensor) -> Type:
        return Type(self.shape, "i32")

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, seed: Array, site: Array) -> Any:
        places = np.indices([*map(fixed, self.shape)], np.int32, sparse=True)
        return self._hashed(seed.reshape(1), [site.reshape(1), *places]).reshape(self.shape)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        seed, site = (scope.read(x, ()) for x in node.inputs)
        hashed: Value = self._hashed(seed, [site, *(scope.k.index(i, "i32") for i in at)])
        return hashed

    def _hashed(self, seed: Any, places: list[Any]) -> Any:
        """The same expression on NumPy's arrays and on a kernel's values, wrapping round."""
        for place in places:
            seed = _mixed(seed) + place * _GOLDEN
        return _mixed(seed)


def _mixed(x: Any) -> Any:
    """Chris Wellons's lowbias32."""
    x = (x ^ x >> 16 & 0xFFFF) * 0x7FEB352D
    x = (x ^ x >> 15 & 0x1FFFF) * (0x846CA68B - 2**32)
    return x ^ x >> 16 & 0xFFFF
