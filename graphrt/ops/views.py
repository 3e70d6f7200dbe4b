"""Views: the same numbers at other positions. Kernels fold them into their addresses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import Array, Gradients, Type, op
from graphrt.graph.origin import located
from graphrt.graph.sizes import (
    Dim,
    Shape,
    Size,
    as_dim,
    as_shape,
    factor,
    fixed,
    product,
    spell,
    terms,
)
from graphrt.graph.tensor import Tensor, check_tensor
from graphrt.ops.kinds import (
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
from graphrt.ops.lookups import get_rows

if TYPE_CHECKING:
    from graphrt.simd.values import Index, Value


@op("permute")
class Permute(Indexed):
    """NumPy's transpose: result axis i is input axis `axes[i]`."""

    axes: tuple[int, ...]
    free, family = True, "view"

    def infer(self, x: Tensor) -> Type:
        if sorted(self.axes) != list(range(x.ndim)):
            raise GraphError(f"{spell(self.axes)} must name each of the {x.ndim} axes once")
        return Type(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def follows(self, axis: int, x: Tensor) -> tuple[int]:
        return (self.axes[axis],)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        source = tuple(at[self.axes.index(axis)] for axis in range(len(at)))
        return scope.read(node.inputs[0], source)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [permute(up, [self.axes.index(axis) for axis in range(node.ndim)])]


@dataclasses.dataclass(frozen=True)
class Shaped(Indexed):
    shape: Shape
    free, family = True, "view"

    def resized(self, axis: int, size: Dim) -> Self:
        return dataclasses.replace(self, shape=replaced(self.shape, axis, size))

    def requires(self, x: Tensor) -> Iterable[Dim]:
        return self.shape

    def typed(self, x: Tensor) -> Type:
        return Type(self.shape, x.dtype)


@op("reshape")
class Reshape(Shaped):
    def infer(self, x: Tensor) -> Type:
        if product(self.shape) != product(x.shape):
            raise GraphError(f"{spell(self.shape)} does not hold the same number of elements")
        return self.typed(x)

    def follows(self, axis: int, x: Tensor) -> tuple[int] | None:
        before, size = product(self.shape[:axis]), self.shape[axis]
        same = (a for a in range(x.ndim) if (product(x.shape[:a]), x.shape[a]) == (before, size))
        return next(((a,) for a in same), None)

    def reference(self, x: Array) -> Array:
        return x.reshape([*map(fixed, self.shape)])

    def splits(self, x: Tensor) -> list[list[int]] | None:
        """The result axes that each input axis becomes; None if any are merged.

        Positions in merged axes would need a division, so then the input is stored instead.
        """
        axes = [axis for axis, dim in enumerate(self.shape) if dim != 1]
        groups: list[list[int]] = []
        for dim in x.shape:
            groups.append([])
            while product(self.shape[axis] for axis in groups[-1]) != dim:
                if not axes:
                    return None
                groups[-1].append(axes.pop(0))
        return groups

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        source = []
        for group in self.splits(node.inputs[0]) or ():
            index: Index = 0
            for axis in group:
                index = index * scope.size(self.shape[axis]) + at[axis]
            source.append(index)
        return scope.read(node.inputs[0], tuple(source))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [reshape(up, node.inputs[0].shape)]


@op("broadcast_to")
class BroadcastTo(Shaped):
    def infer(self, x: Tensor) -> Type:
        if broadcast([x.shape, self.shape]) != self.shape:
            raise GraphError(f"it cannot be broadcast to {spell(self.shape)}")
        return self.typed(x)

    def follows(self, axis: int, x: Tensor) -> tuple[int | None]:
        return (aligned_axis(x, axis - len(self.shape)),)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, [*map(fixed, self.shape)])

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        return scope.read(node.inputs[0], broadcast_position(at, node.inputs[0].shape))

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        return [up]


@op("view")
class View(Shaped):
    """A slice of every axis: `shape[i]` elements from `starts[i]`, `steps[i]` apart."""

    starts: Shape
    steps: tuple[int, ...]

    def infer(self, x: Tensor) -> Type:
        if not len(self.shape) == len(self.starts) == len(self.steps) == x.ndim or 0 in self.steps:
            raise GraphError("it needs a size, a start and a step for each axis")
        if any(isinstance(room, int) and room < 0 for room in self.requires(x)):
            raise GraphError("the index is out of range")
        return self.typed(x)

    def requires(self, x: Tensor) -> Iterable[Dim]:
        spans = zip(x.shape, self.shape, self.starts, self.steps, strict=True)
        for dim, size, start, step in spans:
            low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
            yield from (size, low, dim - 1 - high)

    def follows(self, axis: int, x: Tensor) -> tuple[int] | None:
        whole = (self.shape[axis], self.starts[axis], self.steps[axis]) == (x.shape[axis], 0, 1)
        return (axis,) if whole else None

    def reference(self, x: Array) -> Array:
        spans: Iterable[tuple[Any, ...]] = zip(self.starts, self.steps, self.shape, strict=True)
        for axis, (start, step, size) in enumerate(spans):
            x = x[along(axis, slice(start, None, step))][along(axis, slice(size))]
        return x

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        spans = zip(at, self.steps, self.starts, strict=True)
        return scope.read(node.inputs[0], tuple(i * step + scope.size(s) for i, step, s in spans))

    @staticmethod
    def of(x: Tensor, index: Any) -> Tensor:
        """What `Tensor.__getitem__` calls."""
        return view(x, index)

    def gradient(self, node: Tensor, up: Tensor) -> Gradients:
        whole = node.inputs[0].shape
        for axis, (start, step) in enumerate(zip(self.starts, self.steps, strict=True)):
            if (self.shape[axis], start, step) != (whole[axis], 0, 1):
                up = Spread(axis, whole[axis], start, step)(up)
        return [up]


@op("spread", version=None)
class Spread(Indexed):
    """Undoes a view of one axis: zeros, with the input's elements from `start`, `step` apart."""

    axis: int
    size: Dim
    start: Dim
    step: int

    def infer(self, x: Tensor) -> Type:
        return Type(replaced(x.shape, self.axis, self.size), x.dtype)

    def reference(self, x: Array) -> Array:
        out = np.zeros(replaced(x.shape, self.axis, self.size), x.dtype)
        places = fixed(self.start) + self.step * np.arange(x.shape[self.axis])
        out[along(self.axis, places)] = x
        return out

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        k, (x,), stride = scope.k, node.inputs, abs(self.step)
        ahead = (at[self.axis] - scope.size(self.start)) * (self.step // stride)
        distance = k.index(ahead)
        inside = (distance >= 0) & (distance < scope.size(x.shape[self.axis] * stride))
        result = k.var(k.typed(0, x.dtype).splat(k.lanes_of(at)))
        with k.only(inside := inside & (distance % stride).equals(0)):
            place = ahead if stride == 1 else distance // stride
            value = scope.read(x, replaced(at, self.axis, place))
            result.value = k.select(inside, value, result.value)
        return result.value


@op("diagonals", version=None)
class Diagonals(Indexed):
    """Row i, column j is entry `j - i + rows - 1` of a table's one row: a Toeplitz matrix.

    So row i may be read for i columns past its end, as attention does to see a block's mask.
    """

    shape: Shape
    axes: tuple[int, ...]  # Of the rows and of the columns.
    free, family = True, "view"

    def infer(self, table: Tensor) -> Type:
        return Type(self.shape, table.dtype)

    def repeats(self, operand: int) -> bool:
        return True

    def reference(self, table: Array) -> Any:
        rows, columns = (fixed(self.shape[axis]) for axis in self.axes)
        entries = np.arange(columns) - np.arange(rows)[:, None] + rows - 1
        spread = np.moveaxis(table, self.axes, (0, 1))[0][entries]
        return np.moveaxis(spread, (0, 1), self.axes)

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        rows, columns = self.axes
        entry = at[columns] + (at[rows] * -1 + scope.size(self.shape[rows] - 1))
        return scope.read(node.inputs[0], replaced(replaced(at, rows, 0), columns, entry))


def _span(dim: Dim, item: Any) -> tuple[Dim, Dim, int]:
    """The size, start and step that one index takes from an axis."""

    def place(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        given = as_dim(bound)
        return dim + given if all(count < 0 for _, count in terms(given)) else given

    if isinstance(item, bool | list | np.ndarray | Tensor):
        raise GraphError("it takes numbers and slices; use ops.get_rows or ops.gather")
    if not isinstance(item, slice):
        return 1, place(item, 0), 1
    step = 1 if item.step is None else as_dim(item.step)
    if isinstance(step, Size) or not step:
        raise GraphError("a step must be a number other than zero")
    bounds = [as_dim(bound) for bound in (item.start, item.stop) if bound is not None]
    if isinstance(dim, int) and not any(isinstance(bound, Size) for bound in bounds):
        picked = range(dim)[item]
        return len(picked), picked.start, step
    start = place(item.start, 0 if step > 0 else dim - 1)
    reach = place(item.stop, dim if step > 0 else -1) - start
    if isinstance(reach, int):
        return len(range(0, reach, step)), start, step
    if abs(step) != 1:
        raise GraphError(f"a run of {reach} cannot be taken in steps of {step}")
    return reach * step, start, step


@located
def view(x: Tensor, index: Any) -> Tensor:
    """`x[index]`: NumPy's basic indexing, or `get_rows` if the index is a tensor.

    Where NumPy would shorten a slice to fit a named length, the run is refused.
    """
    if isinstance(index, Tensor):
        return get_rows(x, index)
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    spare = check_tensor(x).ndim - sum(i is not None and i is not ... for i in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise GraphError(f"{index!r} has too many indices")
    items = [each for item in items for each in ([slice(None)] * spare if item is ... else [item])]
    used = [item for item in items if item is not None]
    spans = [_span(dim, item) for dim, item in zip(x.shape, used, strict=True)]
    if spans != [(dim, 0, 1) for dim in x.shape]:
        x = View(*zip(*spans, strict=True))(x)
    sizes = iter(x.shape)
    sized = [(item, 1 if item is None else next(sizes)) for item in items]
    return reshape(x, [size for item, size in sized if item is None or isinstance(item, slice)])


@located
def split(x: Tensor, parts: int, axis: int = -1) -> list[Tensor]:
    """Equal parts along an axis of fixed size; by default, the last."""
    axis = check_axis(x, axis)
    if not isinstance(parts, int) or parts < 1 or fixed(x.shape[axis]) % parts:
        raise GraphError(f"{x.shape[axis]} cannot be split into {parts!r} equal parts")
    size = fixed(x.shape[axis]) // parts
    return [x[along(axis, slice(part * size, (part + 1) * size))] for part in range(parts)]


@located
def permute(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """NumPy's `transpose`; with no axes, it reverses them."""
    axes = range(check_tensor(x).ndim)[::-1] if axes is None else axes
    return Permute(tuple(check_axis(x, axis) for axis in axes))(x)


@located
def reshape(x: Tensor, shape: Iterable[int | str | Size]) -> Tensor:
    """The same elements in another shape, which may hold named lengths and one -1."""
    dims = as_shape(shape)
    if dims.count(-1) == 1:
        rest, known = list(check_tensor(x).shape), []
        for dim in dims:
            if dim in rest:
                rest.remove(dim)
            elif dim != -1:
                known.append(dim)
        (count, extent), divisor = factor(product(rest)), product(known)
        if isinstance(divisor, int) and divisor > 0 and count % divisor == 0:
            dims = replaced(dims, dims.index(-1), count // divisor * extent)
    return x if dims == check_tensor(x).shape else Reshape(dims)(x)


@located
def broadcast_to(x: Tensor, shape: Iterable[int | str | Size]) -> Tensor:
    """NumPy's `broadcast_to`. The shape may hold named lengths."""
    return BroadcastTo(as_shape(shape))(x)
