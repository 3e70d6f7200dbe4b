"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import Array, Gradients, Op, Type, op
from graphrt.graph.origin import located
from graphrt.graph.sizes import Dim, fixed, product
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.arithmetic import Where
from graphrt.ops.kinds import aligned_axis, broadcast
from graphrt.ops.lookups import checked_ids, gather
from graphrt.ops.numbers import arange, promote
from graphrt.ops.views import permute


class Product(Op):
    """Takes weights and rows. Its kernel is a template, with neighbouring ops fused in."""

    family = "product"

    def depth(self, w: Tensor, x: Tensor, *routing: Tensor) -> Dim:
        """How many terms each sum has."""
        return x.shape[-1]


class SharedProduct(Product):
    """One whose weights all sequences share.

    If it has more than two operands, the third chooses among the weights, and any others are
    further weights.
    """


def flipped(x: Tensor) -> Tensor:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def is_routed(node: Tensor) -> bool:
    return isinstance(node.op, SharedProduct) and len(node.inputs) > 2


def has_many_rows(x: Tensor) -> bool:
    """Heads have one row per sequence: too few to learn from, and too few to be worth int8."""
    return product(x.shape[:-1]) != 1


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

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        w, x = node.inputs
        return self(flipped(x), flipped(up)), self(flipped(w), up)


@op("relative_mul_mat")
class RelativeMulMat(Product):
    """A band of `mul_mat`'s result: each row starts one column before the row above it."""

    def infer(self, table: Tensor, x: Tensor) -> Type:
        *stack, rows, entries = MulMat().infer(table, x).shape
        if isinstance(columns := entries - rows + 1, int) and columns < 1:
            raise GraphError(f"the table needs at least {rows} rows")
        return Type((*stack, rows, columns), "f32")

    def requires(self, table: Tensor, x: Tensor) -> Iterable[Dim]:
        return [table.shape[-2] - x.shape[-2] + 1]

    def reference(self, table: Array, x: Array) -> Any:
        rows = np.arange(x.shape[-2])[:, None]
        entries = np.arange(table.shape[-2] - len(rows) + 1) - rows + len(rows) - 1
        return MulMat().reference(table, x)[..., rows, entries]

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        table, x = node.inputs
        columns = arange(table.shape[-2]) + arange(x.shape[-2])[:, None] - (x.shape[-2] - 1)
        inside = (columns >= 0) & (columns < node.shape[-1])
        band = gather(up, Where()(inside, columns, 0)[(None,) * (up.ndim - 2)])
        whole = Where()(inside, band, 0.0)
        return MulMat()(flipped(x), flipped(whole)), MulMat()(flipped(table), whole)


@op("mul_mat_id")
class MulMatId(SharedProduct):
    """Each row against the matrices that it has chosen."""

    def infer(self, w: Tensor, x: Tensor, choices: Tensor, *more: Tensor) -> Type:
        unfit = any(each.varies or each.type != (w.shape, "f32") for each in (w, *more))
        if unfit or w.ndim not in (2, 3):
            raise GraphError(
                "it takes a stack of constant matrices, or a list of them of one shape"
            )
        if choices.dtype != "i32" or choices.ndim != 2:
            raise GraphError("the choices must be i32, as [rows, choices]")
        rows, count = choices.shape
        shapes = [(rows, each, w.shape[-1]) for each in (1, fixed(count))]
        if x.dtype != "f32" or x.shape not in shapes:
            raise GraphError(f"the rows must be f32[{rows}, {count} or 1, {w.shape[-1]}]")
        return Type((rows, count, w.shape[-2]), "f32")

    def follows(self, axis: int, *inputs: Tensor) -> tuple[int | None, ...] | None:
        return None if axis else (None, 0, 0, *[None] * (len(inputs) - 3))

    def reference(self, w: Array, x: Array, *routing: Array) -> Any:
        return routed(w, x, *routing)


def routed(
    w: Array, x: Array, *routing: Array, read: Callable[[Array], Array] = np.asarray
) -> Array:
    choices, *more = routing
    matrices = [matrix for each in (w, *more) for matrix in each.reshape(-1, *w.shape[-2:])]
    rows = np.broadcast_to(x, (*choices.shape, x.shape[-1]))
    out = np.empty((*choices.shape, w.shape[-2]), np.float32)
    for number in np.unique(checked_ids("mul_mat_id", choices, len(matrices))):
        out[choices == number] = rows[choices == number] @ read(matrices[number]).T
    return out


@located
def mul_mat_id(matrices: Tensor | Sequence[Tensor], x: Tensor, choices: Tensor) -> Tensor:
    """`out[i, j] = matrices[choices[i, j]] @ x[i, j]`. Only chosen matrices are read, in place.

    `matrices` is a constant stack or a list. `x` is `[rows, choices or 1, depth]`.
    """
    if not (listed := list(matrices) if isinstance(matrices, list | tuple) else [matrices]):
        raise GraphError("it needs matrices")
    return MulMatId()(listed[0], x, choices, *listed[1:])


@located
def relative_mul_mat(table: Tensor, x: Tensor) -> Tensor:
    """Each of `x`'s m rows against a table by distance: `out[i, j] = x[i] @ table[j - i + m - 1]`.

    A table of `m + n - 1` rows gives `[m, n]`. Stacks broadcast.
    """
    return RelativeMulMat()(*promote([table, x], ["f32"]))


@located
def mul_mat(w: Tensor, x: Tensor) -> Tensor:
    """`x @ w.swapaxes(-1, -2)`: each row of `x` against each row of `w`. Stacks broadcast."""
    w, x = (check_tensor(each) for each in promote([w, x], ["f32"]))
    return MulMat()(w, x[None])[..., 0, :] if x.ndim == 1 else MulMat()(w, x)
