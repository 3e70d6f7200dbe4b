"""Arithmetic, comparisons and logic: what Python's operators on tensors mean."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import Array, Gradients, Type, Varies, op
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import ANY, Elementwise, broadcast
from graphrt.ops.numbers import promote

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.values import Value


class Operator(Elementwise):
    """An op that is the same Python expression on NumPy's arrays and on a kernel's values."""

    takes: ClassVar[tuple[str, ...]] = ("i32", "f32")
    function: ClassVar[Callable[..., Any]]
    arity = 2

    def reference(self, *inputs: Array) -> Any:
        return type(self).function(*inputs)

    def emit(self, k: Kernel, *values: Value) -> Value:
        return type(self).function(*values)  # type: ignore[no-any-return]


@op("add")
class Add(Operator):
    """`a + b`."""

    function = operator.add

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return up, up


@op("sub")
class Sub(Operator):
    """`a - b`."""

    function = operator.sub

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return up, -up


@op("mul")
class Mul(Operator):
    """`a * b`."""

    function = operator.mul

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return up * node.inputs[1], up * node.inputs[0]


@op("div")
class Div(Operator):
    """`a / b`, in f32."""

    function, takes = operator.truediv, ("f32",)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return (share := up / node.inputs[1]), -share * node


@op("neg")
class Neg(Operator):
    function, arity = operator.neg, 1

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [-up]


@op("abs")
class Abs(Operator):
    """The absolute value; also `abs(x)`."""

    function, arity = operator.abs, 1

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        (x,) = node.inputs
        return [Where()(x > 0, up, Where()(x < 0, -up, 0.0))]


@op("cont")
class Cont(Elementwise):
    """The same numbers. In ggml this forces a copy; here the compiler decides."""

    takes = ANY

    def reference(self, x: Array) -> Array:
        return x

    def emit(self, k: Kernel, x: Value) -> Value:
        return x

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up]


@op("copy", version=None)
class Copy(Cont):
    """Gives an output memory of its own."""

    varies = Varies.BY_SEQUENCE


@op("mul_add", version=None)
class MulAdd(Elementwise):
    arity = 3

    def reference(self, a: Array, b: Array, c: Array) -> Any:
        return a * b + c

    def emit(self, k: Kernel, a: Value, b: Value, c: Value) -> Value:
        return k.fma(a, b, c)


@op("floor_div")
class FloorDiv(Elementwise):
    """As in NumPy, dividing by zero gives 0."""

    takes, arity = ("i32",), 2

    def reference(self, a: Array, b: Array) -> Any:
        return a // b

    def emit(self, k: Kernel, a: Value, b: Value) -> Value:
        # f64 holds the quotient exactly enough, has vector instructions, and never traps.
        return k.select(b.equals(0), 0, k.floor(a.to("f64") / b.to("f64")).to("i64").to("i32"))


@op("mod")
class Mod(Elementwise):
    takes, arity = ("i32",), 2

    def reference(self, a: Array, b: Array) -> Any:
        return a % b

    def emit(self, k: Kernel, a: Value, b: Value) -> Value:
        return k.select(b.equals(0), 0, a - FloorDiv().emit(k, a, b) * b)


@op("maximum")
class Maximum(Elementwise):
    """The larger of two, or NaN if either is."""

    takes, arity = ("i32", "f32"), 2

    def reference(self, a: Array, b: Array) -> Any:
        return np.maximum(a, b)

    def emit(self, k: Kernel, a: Value, b: Value) -> Value:
        return k.maximum(a, b)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return _either(node.inputs[0] >= node.inputs[1], up)


@op("minimum")
class Minimum(Elementwise):
    """The smaller of two, or NaN if either is."""

    takes, arity = ("i32", "f32"), 2

    def reference(self, a: Array, b: Array) -> Any:
        return np.minimum(a, b)

    def emit(self, k: Kernel, a: Value, b: Value) -> Value:
        return k.minimum(a, b)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return _either(node.inputs[0] <= node.inputs[1], up)


@op("less")
class Less(Operator):
    function, gives = operator.lt, "bool"


@op("less_equal")
class LessEqual(Operator):
    function, gives = operator.le, "bool"


@op("equal")
class Equal(Operator):
    function, takes, gives = operator.eq, ANY, "bool"

    def emit(self, k: Kernel, *values: Value) -> Value:
        return values[0].equals(values[1])


@op("not_equal")
class NotEqual(Operator):
    function, takes, gives = operator.ne, ANY, "bool"

    def emit(self, k: Kernel, *values: Value) -> Value:
        return values[0].differs(values[1])


@op("logical_and")
class LogicalAnd(Operator):
    function, takes = operator.and_, ("bool",)


@op("logical_or")
class LogicalOr(Operator):
    function, takes = operator.or_, ("bool",)


@op("logical_not")
class LogicalNot(Operator):
    function, takes, arity = operator.invert, ("bool",), 1


@op("where")
class Where(Elementwise):
    """`yes` where the condition holds, else `no`."""

    takes, arity = ANY, 2  # Beside the condition.

    def __call__(self, condition: Any, yes: Any, no: Any) -> Tensor:
        return Tensor(self, [*promote([condition], ["bool"]), *promote([yes, no], ANY)])

    def infer(self, condition: Tensor, yes: Tensor, no: Tensor) -> Type:
        if condition.dtype != "bool":
            raise GraphError("the condition must be bool; compare it with something")
        values = super().infer(yes, no)
        return Type(broadcast([condition.shape, values.shape]), values.dtype)

    def reference(self, condition: Array, yes: Array, no: Array) -> Array:
        return np.where(condition, yes, no)

    def emit(self, k: Kernel, condition: Value, yes: Value, no: Value) -> Value:
        return k.select(condition, yes, no)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return None, *_either(node.inputs[0], up)


def _either(first: Tensor, up: Tensor) -> Gradients:
    return Where()(first, up, 0.0), Where()(first, 0.0, up)


def scale(x: Tensor, factor: float) -> Tensor:
    """`x * factor`."""
    return Mul()(x, factor)
