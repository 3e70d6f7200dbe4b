"""Local algebra: fold scales into weights, give masks one form, contract multiply-adds."""

from __future__ import annotations

import math

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.tensor import Tensor
from graphrt.ops.arithmetic import Add, Cont, Div, Mul, MulAdd, Where
from graphrt.ops.numbers import Literal
from graphrt.ops.products import MulMat
from graphrt.ops.views import Permute, Reshape, View
from graphrt.passes.encoded import stays_in_place
from graphrt.passes.rewrite import Rebuilt, rewrite


def number(tensor: Tensor) -> float | None:
    """The value of a literal that is known at compile time."""
    value = tensor.op.value if isinstance(tensor.op, Literal) else None
    return value if isinstance(value, int | float) else None


def _either_way(node: Tensor) -> list[tuple[Tensor, Tensor]]:
    a, b = node.inputs
    return [(a, b), (b, a)]


def as_mask(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """`visible` and `shown`, if the tensor is `where(visible, shown, -inf)`."""
    if isinstance(tensor.op, Where) and number(tensor.inputs[2]) == -math.inf:
        return tensor.inputs[0], tensor.inputs[1]
    return None


def tidy(graph: Graph) -> Graph:
    """Drop copies, and make each mask the last word: `where(visible, scores, -inf)`."""

    def masked(visible: Tensor, shown: Tensor) -> Tensor:
        if inner := as_mask(shown):
            visible, shown = visible & inner[0], inner[1]
        return ops.where(visible, shown, -math.inf)

    def added(a: Tensor, b: Tensor) -> Tensor | None:
        for x, other in ((a, b), (b, a)):
            if mask := as_mask(other):
                visible, shown = mask
                total = x if number(shown) == 0 else added(x, shown)
                return masked(visible, x + shown if total is None else total)
        return None

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if isinstance(node.op, Cont):
            return new[node.inputs[0]]
        if isinstance(node.op, Where) and number(node.inputs[1]) == -math.inf:
            hidden, _, shown = node.inputs
            return masked(~new[hidden], new[shown])
        if mask := as_mask(node):
            return masked(*(new[x] for x in mask))
        return added(*(new[x] for x in node.inputs)) if isinstance(node.op, Add) else None

    return rewrite(graph, rule)


def fold_scales(graph: Graph) -> Graph:
    """Move a constant factor back into the weights that it follows from."""
    users = graph.users()

    def scaled(x: Tensor, factor: float, new: Rebuilt, reach: int = 8) -> Tensor | None:
        if x.varies is Varies.NEVER:
            return None if stays_in_place(x) else new[x] * factor
        if len(users[x]) > 1 or not reach:
            return None
        if isinstance(x.op, Permute | Reshape | View | MulMat):  # Linear in each input.
            for operand in sorted(x.inputs, key=lambda operand: operand.varies):
                if (folded := scaled(operand, factor, new, reach - 1)) is not None:
                    return x.op(*(folded if each is operand else new[each] for each in x.inputs))
        if isinstance(x.op, Add):
            a, b = (scaled(operand, factor, new, reach - 1) for operand in x.inputs)
            return None if a is None or b is None else a + b
        return None

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not isinstance(node.op, Mul | Div) or node.dtype != "f32" or not node.varies:
            return None
        divides = isinstance(node.op, Div)
        for x, by in _either_way(node)[: 1 if divides else 2]:
            # An extreme factor could overflow or flush weights where the result would survive.
            if (value := number(by)) and 1e-6 < abs(value) < 1e6:
                return scaled(x, 1 / value if divides else value, new)
        return None

    return rewrite(graph, rule)


def fold_offsets(graph: Graph) -> Graph:
    """`(x + a) + b` as `x + (a + b)`, for constants `a` and `b`."""
    users = graph.users()

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if isinstance(node.op, Add):
            inner, b = node.inputs
            if isinstance(inner.op, Add) and len(users[inner]) == 1 and not b.varies:
                x, a = inner.inputs
                if x.varies and not a.varies and a.shape == b.shape != ():
                    return new[x] + (new[a] + new[b])
        return None

    return rewrite(graph, rule)


def contract(graph: Graph) -> Graph:
    """`a * b + c` as one instruction. Deciding it here makes every kernel round alike."""
    users = graph.users()

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if isinstance(node.op, Add) and node.dtype == "f32":
            for x, addend in _either_way(node):
                if isinstance(x.op, Mul) and x.varies and len(users[x]) == 1:
                    return MulAdd()(*(new[each] for each in (*x.inputs, addend)))
        return None

    return rewrite(graph, rule)
