"""Numbers that need no memory, and conversions between types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import COMPUTED, Array, Gradients, Type, as_dtype, op
from graphrt.graph.origin import located
from graphrt.graph.sizes import Dim, Size, as_dim, fixed
from graphrt.graph.sources import constant
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.kinds import ANY, Elementwise, Indexed, Position, Scope

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.values import Value

ARRAY_LABEL = "array"  # Of a constant that was given as a bare NumPy array.


@op("literal")
class Literal(Indexed):
    """One number, or a sequence's length as a number."""

    value: float | Size
    dtype: str
    free = True

    def infer(self) -> Type:
        if self.dtype not in COMPUTED or not isinstance(self.value, int | float | Size):
            raise GraphError(f"{self.value!r} is not a number of type {self.dtype}")
        number, whole = self.value, range(-(2**31), 2**31) if self.dtype == "i32" else range(2)
        fits = isinstance(number, Size) or (isinstance(number, int) and number in whole)
        if self.dtype != "f32" and not fits:
            raise GraphError(f"{self.value} does not fit in {self.dtype}; write it as a float")
        if isinstance(number, int) and abs(number) >= 2**128:
            raise GraphError("the number does not fit in f32")
        return Type((), self.dtype)

    def requires(self) -> Iterable[Dim]:
        if not isinstance(self.value, Size) or self.dtype != "i32":
            return []
        return [2**31 - 1 - self.value, self.value + 2**31]

    def reference(self) -> Any:
        return self.value

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        if isinstance(self.value, Size):
            return scope.k.index(scope.size(self.value), self.dtype)
        return scope.k.typed(self.value, self.dtype)


@op("arange")
class Arange(Indexed):
    """0, 1, 2, ..."""

    size: Dim
    free = True

    def infer(self) -> Type:
        if isinstance(self.size, int) and not 1 <= self.size < 2**31:
            raise GraphError("the range is empty" if self.size < 1 else "it does not fit in i32")
        return Type((self.size,), "i32")

    def requires(self) -> Iterable[Dim]:
        return [self.size, 2**31 - 1 - self.size]

    def reference(self) -> Array:
        return np.arange(fixed(self.size))

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        return scope.k.index(at[0], "i32")


@op("cast")
class Cast(Elementwise):
    """Floats become integers towards zero, saturating; NaN becomes 0."""

    dtype: str
    takes = ANY

    def infer(self, x: Tensor) -> Type:
        if self.dtype not in COMPUTED:
            raise GraphError(f"dtype {self.dtype!r} is not one of {', '.join(COMPUTED)}")
        return Type(super().infer(x).shape, self.dtype)

    def reference(self, x: Array) -> Array:
        if self.dtype == "i32":
            return np.nan_to_num(x.astype(np.float64)).clip(-(2**31), 2**31 - 1)
        return x

    def emit(self, k: Kernel, x: Value) -> Value:
        return x.to(self.dtype)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up]


@op("widen")
class Widen(Indexed):
    """f16 or bf16 weights as f32. Kernels do it as they read, so a table stays in its file."""

    free = True

    def infer(self, x: Tensor) -> Type:
        if x.dtype not in ("f16", "bf16"):
            raise GraphError("it takes f16 or bf16")
        return Type(x.shape, "f32")

    def reference(self, x: Array) -> Array:
        return x if x.dtype == np.float16 else (x.astype(np.uint32) << 16).view(np.float32)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        return scope.k.widen(scope.read(node.inputs[0], at))


@located
def arange(start: int | str | Size, stop: int | str | Size | None = None, step: int = 1) -> Tensor:
    """Whole numbers as i32, like NumPy's. `arange("n")` is a sequence's positions."""
    first, last = (0, as_dim(start)) if stop is None else (as_dim(start), as_dim(stop))
    span = last - first
    if isinstance(span, int) and isinstance(step, int) and step:
        counted = Arange(len(range(0, span, step)))()
    elif step in (1, -1):
        counted = Arange(span * step)()
    else:
        raise GraphError(f"arange cannot cover {span} in steps of {step!r}")
    scaled = counted if step == 1 else counted * step
    return scaled if first == 0 else scaled + first


@located
def cast(x: Tensor, dtype: str) -> Tensor:
    """`x` as "f32", "i32" or "bool"."""
    dtype = as_dtype(dtype)
    return x if check_tensor(x).dtype == dtype else Cast(dtype)(x)


def promote(operands: Sequence[Any], allowed: Sequence[str]) -> list[Any]:
    """Tensors, numbers and arrays as tensors of the first allowed type that holds them all.

    If there is none they are passed on as they are, for the op's type rule to refuse.
    """
    items = [tensor_or_number(operand) for operand in operands]
    kinds = [_dtype(item) for item in items]
    for dtype in allowed:
        if all(kind in COMPUTED[COMPUTED.index(dtype) :] for kind in kinds):
            return [cast(x, dtype) if isinstance(x, Tensor) else Literal(x, dtype)() for x in items]
    return [
        Literal(x, kind)() if kind and not isinstance(x, Tensor) else x
        for x, kind in zip(items, kinds, strict=True)
    ]


def tensor_or_number(operand: Any) -> Any:
    if isinstance(operand, np.generic):
        return operand.item()
    return constant(ARRAY_LABEL, operand)() if isinstance(operand, np.ndarray) else operand


def _dtype(item: Any) -> str | None:
    if isinstance(item, Tensor):
        return item.dtype
    return {bool: "bool", int: "i32", Size: "i32", float: "f32"}.get(type(item))
