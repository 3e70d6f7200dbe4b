"""Activations and the elementary functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.graph.op import Array, Gradients, op
from graphrt.graph.tensor import Tensor
from graphrt.ops.arithmetic import Where
from graphrt.ops.kinds import Elementwise

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.values import Value

# The normal tail's eighth root is smooth enough for one short polynomial, so GELU needs no
# exponential or division. Minimax on [0, 6]; the result is within 3e-7 + 1 ulp.
_TAIL_ROOT = (
    0.917004125, -9.14616871e-2, -3.18988762e-2, -7.47082283e-4,
    1.59770463e-3, -2.7509597e-5, -3.8046541e-5, 3.41215098e-6,
)  # fmt: skip


@op("gelu")
class Gelu(Elementwise):
    """`x * P(X < x)` for a standard normal X: the erf form, not the tanh one."""

    def reference(self, x: Array) -> Any:
        return x * _below(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        distance = k.min(6, abs(x))
        return k.fma(-distance, _tail(k, distance), k.max(0, x))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up * GeluSlope()(node.inputs[0])]


@op("gelu_slope", version=None)
class GeluSlope(Elementwise):
    def reference(self, x: Array) -> Any:
        return _below(x) + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi)

    def emit(self, k: Kernel, x: Value) -> Value:
        tail = _tail(k, k.min(6, abs(x)))
        density = k.decay(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return k.fma(x, density, k.select(x < 0, tail, 1 - tail))


def _below(x: Array) -> Any:
    return np.vectorize(math.erfc, otypes=[float])(x / -math.sqrt(2)) / 2


def _tail(k: Kernel, distance: Value) -> Value:
    tail = k.polynomial(distance, _TAIL_ROOT)
    for _ in range(3):
        tail *= tail
    return tail


@op("relu")
class Relu(Elementwise):
    """`maximum(x, 0)`."""

    takes = ("i32", "f32")

    def reference(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.max(0, x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [Where()(node > 0, up, 0.0)]


@op("sigmoid")
class Sigmoid(Elementwise):
    """`1 / (1 + exp(-x))`."""

    def reference(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

    def emit(self, k: Kernel, x: Value) -> Value:
        return 1 / (1 + k.exp(-x))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up * node * (1 - node)]


@op("silu")
class Silu(Elementwise):
    """`x * sigmoid(x)`."""

    def reference(self, x: Array) -> Any:
        return x / (1 + np.exp(-x))

    def emit(self, k: Kernel, x: Value) -> Value:
        return x / (1 + k.exp(-x))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        gate = Sigmoid()(x := node.inputs[0])
        return [up * gate * (1 + x * (1 - gate))]


@op("tanh")
class Tanh(Elementwise):
    """The hyperbolic tangent."""

    def reference(self, x: Array) -> Any:
        return np.tanh(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.tanh(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up * (1 - node * node)]


@op("exp")
class Exp(Elementwise):
    """e to the power `x`."""

    def reference(self, x: Array) -> Any:
        return np.exp(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.exp(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up * node]


@op("log")
class Log(Elementwise):
    """The natural logarithm."""

    def reference(self, x: Array) -> Any:
        return np.log(x.astype(np.float64))

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.log(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up / node.inputs[0]]


@op("sqrt")
class Sqrt(Elementwise):
    """The square root."""

    def reference(self, x: Array) -> Any:
        return np.sqrt(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.sqrt(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up / (2 * node)]


@op("sin")
class Sin(Elementwise):
    """The sine. Compiled code gives NaN for angles beyond 1e9."""

    def reference(self, x: Array) -> Any:
        return np.sin(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.sin(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up * Cos()(node.inputs[0])]


@op("cos")
class Cos(Elementwise):
    """The cosine. Compiled code gives NaN for angles beyond 1e9."""

    def reference(self, x: Array) -> Any:
        return np.cos(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.sin(x, quarter_turns=1)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [-up * Sin()(node.inputs[0])]


@op("floor")
class Floor(Elementwise):
    """The largest whole number that is not above `x`, as f32."""

    def reference(self, x: Array) -> Any:
        return np.floor(x)

    def emit(self, k: Kernel, x: Value) -> Value:
        return k.floor(x)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [None]
