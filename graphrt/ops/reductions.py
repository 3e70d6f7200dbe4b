"""Sums, means, maxima and minima over any axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import Array, Gradients, Op, Type, op
from graphrt.graph.origin import located
from graphrt.graph.sizes import Dim, product
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.kinds import Indexed, Position, RowOp, Scope, check_axis, replaced
from graphrt.ops.numbers import cast, promote
from graphrt.ops.views import broadcast_to, reshape

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Combine, Row
    from graphrt.simd.values import Value

Axes = int | Iterable[int] | None


@dataclass(frozen=True)
class Reduction(Op):
    """Reduces one axis to size 1."""

    how: str
    axis: int

    def infer(self, x: Tensor) -> Type:
        if self.how not in ("sum", "max", "min") or x.dtype not in ("f32", "i32"):
            raise GraphError("it takes the sum, max or min of numbers")
        if not 0 <= self.axis < x.ndim or (self.axis == x.ndim - 1) != isinstance(self, RowOp):
            raise GraphError(f"it cannot reduce axis {self.axis}")
        return Type(replaced(x.shape, self.axis, 1), x.dtype)

    def requires(self, x: Tensor) -> Iterable[Dim]:
        return [] if self.how == "sum" else [x.shape[self.axis] - 1]

    def follows(self, axis: int, x: Tensor) -> tuple[int] | None:
        return None if axis == self.axis else (axis,)

    def reference(self, x: Array) -> Any:
        return getattr(np, self.how)(x, axis=self.axis, keepdims=True)

    def monoid(self, k: Kernel, dtype: str) -> tuple[Combine, Value]:
        low, high = (-math.inf, math.inf) if dtype == "f32" else (-(2**31), 2**31 - 1)
        choices: dict[str, tuple[Combine, float]]
        choices = {"sum": (operator.add, 0), "max": (k.maximum, low), "min": (k.minimum, high)}
        combine, identity = choices[self.how]
        return combine, k.typed(identity, dtype)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        (x,) = node.inputs
        if self.how == "sum":
            return [broadcast_to(up, x.shape)]
        reached = cast(x == node, "f32")  # Ties share it.
        return [reached * (up / sum(reached, self.axis, keepdims=True))]


@op("reduce_row")
class ReduceRow(Reduction, RowOp):
    """The lanes run along the reduced axis."""

    rereads = False

    def emit(self, k: Kernel, x: Row) -> Value:
        return x.fold(*self.monoid(k, x.dtype))


@op("reduce")
class Reduce(Reduction, Indexed):
    """The lanes run along another axis, and each keeps its own total."""

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        k, (x,) = scope.k, node.inputs
        combine, identity = self.monoid(k, x.dtype)
        total = k.var(identity.splat(k.lanes_of(at)))
        with k.loop(scope.size(x.shape[self.axis])) as i:
            total.value = combine(total.value, scope.read(x, replaced(at, self.axis, i)))
        return total.value


def _axes(x: Tensor, axis: Axes) -> list[int]:
    every = range(check_tensor(x).ndim)
    given = every if axis is None else axis if isinstance(axis, Iterable) else [axis]
    axes = sorted((check_axis(x, each) for each in given), reverse=True)
    if len(set(axes)) != len(axes):
        raise GraphError(f"{axis} repeats an axis")
    return axes


def _reduce(how: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    (x,) = promote([x], ("i32", "f32"))
    for each in axes:
        x = (ReduceRow if each == x.ndim - 1 else Reduce)(how, each)(x)
    return x if keepdims else reshape(x, [d for a, d in enumerate(x.shape) if a not in axes])


@located
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over an axis, several, or all."""
    return _reduce("sum", x, axis, keepdims)


@located
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element over an axis, several, or all."""
    return _reduce("max", x, axis, keepdims)


@located
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element over an axis, several, or all."""
    return _reduce("min", x, axis, keepdims)


@located
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over an axis, several, or all, as f32."""
    axes = _axes(x, axis)
    return sum(cast(x, "f32"), axes, keepdims) / product(x.shape[each] for each in axes)
