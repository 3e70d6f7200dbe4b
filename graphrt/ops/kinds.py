"""The kinds of op. Passes and kernels look only at the kind, so a new op fuses as its kind does."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

from graphrt.errors import GraphError
from graphrt.graph.op import Op, Type, is_foreign
from graphrt.graph.origin import locate
from graphrt.graph.sizes import Dim, Shape, spell
from graphrt.graph.tensor import Tensor, check_tensor

if TYPE_CHECKING:
    from graphrt.simd.kernel import Kernel
    from graphrt.simd.rows import Row
    from graphrt.simd.values import Count, Index, Value

Position: TypeAlias = "tuple[Index, ...]"
ANY = ("bool", "i32", "f32")  # In the order of promotion.


class Elementwise(Op):
    """Each result comes from the inputs at the same position, broadcast as in NumPy."""

    takes: ClassVar[tuple[str, ...]] = ("f32",)  # Operands are promoted to the first that fits.
    gives: ClassVar[str | None] = None  # The operands' type, unless set.
    arity: ClassVar[int] = 1  # Checked for graphrt's own ops; a user's `emit` says its own.

    def __call__(self, *operands: Any) -> Tensor:
        from graphrt.ops.numbers import promote

        if not operands:
            raise locate(GraphError("it needs operands"), self.name, [])
        return Tensor(self, promote(operands, self.takes))

    def infer(self, *inputs: Any) -> Type:
        if len(inputs) != self.arity and not is_foreign(type(self)):
            raise GraphError(f"its number of operands must be {self.arity}, not {len(inputs)}")
        if inputs[0].dtype not in self.takes or len({x.dtype for x in inputs}) > 1:
            raise GraphError(f"it works on {' or '.join(self.takes)}")
        return Type(broadcast(x.shape for x in inputs), self.gives or inputs[0].dtype)

    def follows(self, axis: int, *inputs: Any) -> tuple[int | None, ...]:
        rank = max(x.ndim for x in inputs)
        return tuple(aligned_axis(x, axis - rank) for x in inputs)

    def emit(self, k: Kernel, *values: Any) -> Value:
        """The result for some lanes, given the inputs' values there."""
        raise NotImplementedError("the op has no `emit` method")


class RowOp(Op):
    """Works on each row (the last axis) by itself."""

    family = "row"
    rereads: ClassVar[bool] = True  # Whether `emit` passes over its input more than once.

    def infer(self, x: Tensor) -> Type:
        if x.dtype != "f32" or not x.ndim:
            raise GraphError("it needs an f32 tensor with at least one axis")
        return x.type

    def follows(self, axis: int, x: Tensor) -> tuple[int] | None:
        return None if axis == x.ndim - 1 else (axis,)

    def emit(self, k: Kernel, x: Row) -> Row | Value:
        """The result for one row; a scalar if the result's rows have one element."""
        raise NotImplementedError("the op has no `emit` method")


class Indexed(Op):
    """Works out each result by reading its inputs at positions of its own choosing."""

    free: ClassVar[bool] = False  # So cheap that every reader redoes it, and it is never stored.

    def repeats(self, operand: int) -> bool:
        """Whether an input's elements may each be read many times."""
        return False

    def emit(self, scope: Scope, node: Tensor, at: Position) -> Value:
        """The result at one position. At most one of its indices runs across the lanes."""
        raise NotImplementedError


class Scope(Protocol):
    """What a kernel offers an indexed op."""

    k: Kernel

    def size(self, dim: Dim) -> Count:
        """A size, for the sequence at hand."""

    def read(self, tensor: Tensor, at: Position) -> Value:
        """An input's value, whether stored or computed on the spot."""

    def checked(self, node: Tensor, index: Value, limit: Dim) -> Value:
        """An index that is safe to read at. If it was out of range, the run fails."""


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    result = []
    for dims in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(sizes := set(dims) - {1}) > 1:
            raise GraphError(f"{' and '.join(map(spell, shapes))} do not broadcast")
        result.append(sizes.pop() if sizes else 1)
    return tuple(reversed(result))


def broadcast_position(at: Position, shape: Shape) -> Position:
    """Where a tensor of this shape is read when it is broadcast to position `at`."""
    return tuple(
        0 if dim == 1 else i for dim, i in zip(shape, at[len(at) - len(shape) :], strict=True)
    )


def aligned_axis(x: Tensor, from_end: int) -> int | None:
    """The axis of `x` that broadcasting lines up with a negative axis, if it varies there."""
    return x.ndim + from_end if -from_end <= x.ndim and x.shape[from_end] != 1 else None


def check_axis(x: Tensor, axis: Any) -> int:
    """An axis of `x`, counted from the front."""
    try:
        return range(check_tensor(x).ndim)[axis]  # type: ignore[no-any-return]
    except (IndexError, TypeError):
        raise GraphError(f"there is no axis {axis!r}") from None


def replaced(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The index that applies `item` to one axis, of an array or a tensor."""
    return (*[slice(None)] * axis, item)
