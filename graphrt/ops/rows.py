"""Norms, softmax and running sums, along the last axis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

import graphrt.ops.reductions as reductions
from graphrt.errors import GraphError
from graphrt.graph.op import Array, Gradients, Type, op
from graphrt.graph.sizes import Dim
from graphrt.graph.tensor import Tensor
from graphrt.ops.functions import Exp, Sqrt
from graphrt.ops.kinds import RowOp
from graphrt.ops.numbers import promote

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Row


@op("rms_norm")
class RmsNorm(RowOp):
    """Scale each row to unit root mean square."""

    eps: float

    def infer(self, x: Tensor) -> Type:
        if not isinstance(self.eps, int | float) or not self.eps >= 0:
            raise GraphError(f"eps must be a number of at least 0, not {self.eps!r}")
        return super().infer(x)

    def reference(self, x: Array) -> Any:
        return x / np.sqrt(_mean(x * x) + self.eps)

    def emit(self, k: Kernel, x: Row) -> Row:
        scale = 1 / k.sqrt(x.map(lambda v: v * v).mean() + self.eps)
        return x.map(lambda v: v * scale)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [self.through(node.inputs[0], node, up)]

    def through(self, x: Tensor, y: Tensor, up: Tensor) -> Tensor:
        return (up - y * _row_mean(up * y)) * (1 / Sqrt()(_row_mean(x * x) + self.eps))


@op("norm")
class Norm(RmsNorm):
    """Shift and scale each row to zero mean and unit variance."""

    def reference(self, x: Array) -> Any:
        return super().reference(x - _mean(x))

    def emit(self, k: Kernel, x: Row) -> Row:
        mean = x.mean()
        return super().emit(k, x.map(lambda v: v - mean))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        (x,) = node.inputs
        return [self.through(x - _row_mean(x), node, up - _row_mean(up))]


@op("soft_max")
class SoftMax(RowOp):
    def requires(self, x: Tensor) -> Iterable[Dim]:
        return [x.shape[-1] - 1]

    def reference(self, x: Array) -> Any:
        weights = np.exp(x - x.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def emit(self, k: Kernel, x: Row) -> Row:
        peak = x.fold(k.max, k.typed(-math.inf, "f32"))
        weights = x.map(lambda v: k.decay(v - peak)).keep()
        scale = 1 / weights.sum()
        return weights.map(lambda v: v * scale)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [node * (up - reductions.sum(up * node, -1, keepdims=True))]


@op("log_soft_max")
class LogSoftMax(RowOp):
    def requires(self, x: Tensor) -> Iterable[Dim]:
        return [x.shape[-1] - 1]

    def reference(self, x: Array) -> Any:
        below = x - x.max(axis=-1, keepdims=True)
        return below - np.log(np.exp(below).sum(axis=-1, keepdims=True))

    def emit(self, k: Kernel, x: Row) -> Row:
        peak = x.fold(k.max, k.typed(-math.inf, "f32"))
        total = k.log(x.map(lambda v: k.decay(v - peak)).sum())
        return x.map(lambda v: v - peak - total)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up - Exp()(node) * reductions.sum(up, -1, keepdims=True)]


@op("cumsum")
class CumSum(RowOp):
    def infer(self, x: Tensor) -> Type:
        if x.dtype not in ("f32", "i32") or not x.ndim:
            raise GraphError("it needs numbers, with at least one axis")
        return x.type

    def reference(self, x: Array) -> Array:
        return np.cumsum(x, axis=-1)

    def emit(self, k: Kernel, x: Row) -> Row:
        sums = x.reserve()
        total = k.var(k.typed(0, sums.dtype))
        with k.loop(x.size) as i:
            total.value += x[i]
            sums[i] = total.value
        return x.held_in(sums)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [CumSum()(up[..., ::-1])[..., ::-1]]


def _mean(x: Array) -> Any:
    return x.sum(axis=-1, keepdims=True) / x.shape[-1]  # np.mean warns about empty rows.


def _row_mean(x: Tensor) -> Tensor:
    return reductions.mean(x, -1, keepdims=True)


def norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps)` along the last axis, with no weights."""
    return Norm(_plain(eps))(x)


def rms_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps)` along the last axis, with no weights."""
    return RmsNorm(_plain(eps))(x)


def soft_max(x: Tensor) -> Tensor:
    """Softmax along the last axis."""
    return SoftMax()(x)


def log_soft_max(x: Tensor) -> Tensor:
    """The logarithm of softmax, which never underflows."""
    return LogSoftMax()(x)


def cumsum(x: Tensor) -> Tensor:
    """Running sums along the last axis."""
    return CumSum()(*promote([x], ("i32", "f32")))


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number
