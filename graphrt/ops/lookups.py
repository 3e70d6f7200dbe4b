"""Ops that choose where to read: table lookups and joining."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError, InputError
from graphrt.graph.op import Array, Gradients, Type, op
from graphrt.graph.origin import located
from graphrt.graph.sizes import Dim, Shape, fixed
from graphrt.graph.sources import State
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.kinds import (
    ANY,
    Indexed,
    Position,
    Scope,
    aligned_axis,
    along,
    broadcast,
    broadcast_position,
    check_axis,
    replaced,
)
from graphrt.ops.numbers import promote, tensor_or_number

if TYPE_CHECKING:
    from graphrt.simd.values import Value


def out_of_range(who: str, index: int, limit: int) -> InputError:
    return InputError(f"{who}: id {index} is outside the table, whose ids are 0 to {limit - 1}")


def checked_ids(who: str, ids: Array, limit: int) -> Array:
    if (bad := ids[(ids < 0) | (ids >= limit)]).size:
        raise out_of_range(who, bad[0], limit)
    return ids


@op("get_rows")
class GetRows(Indexed):
    """`table[ids]`. Negative ids are errors; they do not count from the end."""

    def infer(self, table: Tensor, ids: Tensor) -> Type:
        if ids.dtype != "i32" or not table.ndim:
            raise GraphError("it takes a table and i32 ids")
        return Type(ids.shape + table.shape[1:], table.dtype)

    def requires(self, table: Tensor, ids: Tensor) -> Iterable[Dim]:
        return [table.shape[0] - 1]

    def follows(self, axis: int, table: Tensor, ids: Tensor) -> tuple[int | None, int | None]:
        return (None, axis) if axis < ids.ndim else (axis - ids.ndim + 1, None)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, table: Array, ids: Array) -> Any:
        return table[checked_ids(self.name, ids, len(table))]

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        table, ids = node.inputs
        row = scope.checked(node, scope.read(ids, at[: ids.ndim]), table.shape[0])
        return scope.read(table, (row, *at[ids.ndim :]))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        table, ids = node.inputs
        return ScatterRows(table.shape[0])(up, ids), None


@op("gather")
class Gather(Indexed):
    """NumPy's `take_along_axis`, without negative indices."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        if indices.dtype != "i32" or indices.ndim != x.ndim or not 0 <= self.axis < x.ndim:
            raise GraphError("it takes i32 indices with as many axes as the tensor")
        return Type(broadcast([replaced(x.shape, self.axis, 1), indices.shape]), x.dtype)

    def requires(self, x: Tensor, indices: Tensor) -> Iterable[Dim]:
        return [x.shape[self.axis] - 1]

    def follows(self, axis: int, x: Tensor, indices: Tensor) -> tuple[int | None, int | None]:
        source = None if axis == self.axis else aligned_axis(x, axis - x.ndim)
        return source, aligned_axis(indices, axis - x.ndim)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, checked_ids(self.name, indices, x.shape[self.axis]), self.axis)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        x, indices = node.inputs
        index = scope.read(indices, broadcast_position(at, indices.shape))
        index = scope.checked(node, index, x.shape[self.axis])
        return scope.read(x, replaced(broadcast_position(at, x.shape), self.axis, index))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        x, indices = node.inputs
        return Scatter(self.axis, x.shape[self.axis])(up, indices), None


@op("scatter", version=None)
class Scatter(Indexed):
    """Undoes `gather`: each element is added to zeros, at its index along the axis."""

    axis: int
    size: Dim

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        return Type(replaced(x.shape, self.axis, self.size), x.dtype)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, x: Array, indices: Array) -> Array:
        out = np.zeros(replaced(x.shape, self.axis, self.size), x.dtype)
        np.add.at(out, replaced(tuple(np.indices(x.shape, sparse=True)), self.axis, indices), x)
        return out

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        (x, indices), sources = node.inputs, (node.inputs[0].shape[self.axis],)
        return _matching_sum(scope, x, indices, at, self.axis, sources)


@op("scatter_rows", version=None)
class ScatterRows(Indexed):
    """Undoes `get_rows`: each row is added to a table of zeros, at its id."""

    size: Dim

    def infer(self, rows: Tensor, ids: Tensor) -> Type:
        return Type((self.size, *rows.shape[ids.ndim :]), rows.dtype)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, rows: Array, ids: Array) -> Array:
        out = np.zeros((fixed(self.size), *rows.shape[ids.ndim :]), rows.dtype)
        np.add.at(out, ids, rows)
        return out

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        rows, ids = node.inputs
        return _matching_sum(scope, rows, ids, at, 0, ids.shape)


def _matching_sum(
    scope: Scope, x: Tensor, indices: Tensor, at: Position, axis: int, sources: Shape
) -> Value:
    """The sum of `x`, over the axes that replace `axis`, where the index is this position."""
    k = scope.k
    total = k.var(k.typed(0, x.dtype).splat(k.lanes_of(at)))
    with ExitStack() as loops:
        source = [loops.enter_context(k.loop(scope.size(dim))) for dim in sources]
        place = (*at[:axis], *source, *at[axis + 1 :])
        index = scope.read(indices, broadcast_position(place[: indices.ndim], indices.shape))
        with k.only(hit := index.equals(k.index(at[axis], "i32"))):
            total.value += k.select(hit, scope.read(x, place), 0)
    return total.value


@op("concat")
class Concat(Indexed):
    axis: int

    def infer(self, *parts: Tensor) -> Type:
        if len({(replaced(x.shape, self.axis, 1), x.dtype) for x in parts}) != 1:
            raise GraphError(f"the parts may differ only in axis {self.axis}")
        size = sum(x.shape[self.axis] for x in parts)
        axis = range(parts[0].ndim).index(self.axis)
        return Type(replaced(parts[0].shape, axis, size), parts[0].dtype)

    def follows(self, axis: int, *parts: Tensor) -> tuple[int, ...] | None:
        return None if axis == self.axis else (axis,) * len(parts)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        k, index = scope.k, at[self.axis]
        result = k.var(k.typed(0, node.dtype).splat(k.lanes_of(at)))
        start: Dim = 0
        for part in node.inputs:
            local = index - scope.size(start)
            inside = (k.index(local) >= 0) & (k.index(local) < scope.size(part.shape[self.axis]))
            with k.only(inside):
                value = scope.read(part, replaced(at, self.axis, local))
                result.value = k.select(inside, value, result.value)
            start += part.shape[self.axis]
        return result.value

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        ends = list(itertools.accumulate([0, *(part.shape[self.axis] for part in node.inputs)]))
        return [up[along(self.axis, slice(*span))] for span in itertools.pairwise(ends)]


@located
def get_rows(table: Tensor | Array, ids: Tensor) -> Tensor:
    """`table[ids]`. An id outside the table, or below zero, is an error when the graph runs."""
    return GetRows()(tensor_or_number(table), tensor_or_number(ids))


@located
def gather(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """NumPy's `take_along_axis`. An index outside the axis is an error when the graph runs."""
    return Gather(check_axis(x, axis))(x, tensor_or_number(indices))


@located
def concat(parts: Sequence[Tensor | Array], axis: int = 0) -> Tensor:
    """NumPy's `concatenate`. Joining along named lengths adds them."""
    if not isinstance(parts, list | tuple) or not parts:
        raise GraphError("it takes a list of one or more tensors")
    first, *rest = promote(parts, ANY)
    return Concat(check_axis(first, axis))(first, *rest) if rest else check_tensor(first)


def appends(node: Tensor) -> bool:
    """Whether it is a state with more rows after it, which can be worked out in place."""
    return isinstance(node.op, Concat) and not node.op.axis and isinstance(node.inputs[0].op, State)
