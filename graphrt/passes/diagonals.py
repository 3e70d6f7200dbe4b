"""Work out functions of the distance between two positions once per distance, not once per pair.

Relative biases and windows are such functions. Each becomes a table of about 2n entries, and a
view of it from which attention loads a whole vector at a time.
"""

from __future__ import annotations

from typing import NamedTuple

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import Dim, Size, magnitude, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.arithmetic import Add, Equal, Less, LessEqual, NotEqual, Sub
from graphrt.ops.kinds import replaced
from graphrt.ops.numbers import Arange, Cast, Literal
from graphrt.ops.views import Diagonals, Permute, Reshape, View
from graphrt.passes.rewrite import Rebuilt, rewrite

_EXACT = 2**20  # Positions that are moved by less than this stay exact in f32.


class Table(NamedTuple):
    """A tensor's last row, carried on for as many more columns as it has rows."""

    tensor: Tensor
    axes: tuple[int, ...]  # Of the rows and of the columns.


def tabulate_distances(graph: Graph) -> Graph:
    tables: dict[Tensor, Table] = {}

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        axes = tuple(axis for axis, dim in enumerate(node.shape) if isinstance(dim, Size))
        if len(axes) != 2:
            return None
        rows, columns = (node.shape[axis] for axis in axes)
        moves = [node.op.follows(axis, *node.inputs) for axis in axes]
        if moves[0] is None or moves[1] is None:
            return None
        followed = list(zip(moves[0], moves[1], strict=True))
        operands = _seed(node, followed, axes) or _tabulated(node, followed, tables, new)
        if not operands:
            return None
        op = node.op.resized(axes[0], 1).resized(axes[1], rows + columns)
        tables[node] = Table(Tensor(op, operands), axes)
        # `cont` has the table stored in this order, though it be a view of something else.
        return Diagonals(node.shape, axes)(ops.cont(tables[node].tensor))

    return rewrite(graph, rule)


Followed = list[tuple[int | None, int | None]]  # Each operand's axes for the rows and columns.


def _tabulated(
    node: Tensor, followed: Followed, tables: dict[Tensor, Table], new: Rebuilt
) -> list[Tensor]:
    """The operands of a node's table, if all that vary with position have tables themselves."""
    varying = [
        (x, axes) for x, axes in zip(node.inputs, followed, strict=True) if axes != (None, None)
    ]
    if not varying or not all(x in tables and tables[x].axes == axes for x, axes in varying):
        return []
    return [
        new[x] if axes == (None, None) else tables[x].tensor
        for x, axes in zip(node.inputs, followed, strict=True)
    ]


def _seed(node: Tensor, followed: Followed, axes: tuple[int, ...]) -> list[Tensor]:
    """The operands of a node's table, if it subtracts or compares a row's and a column's place."""
    if not isinstance(node.op, Sub | Less | LessEqual | Equal | NotEqual):
        return []
    rows, span = node.shape[axes[0]], node.shape[axes[0]] + node.shape[axes[1]]
    operands = []
    for x, (_, along_columns) in zip(node.inputs, followed, strict=True):
        if (first := _first_position(x)) is None:
            return []
        if along_columns is None:
            operands.append(Literal(first + rows - 1, x.dtype)())
        else:
            # One entry is spare. It must not be a new distance, which a lookup might not have.
            places = ops.cast(ops.minimum(ops.arange(span), span - 2) + first, x.dtype)
            operands.append(ops.reshape(places, replaced((1,) * node.ndim, axes[1], span)))
    return operands


def _first_position(x: Tensor) -> Dim | None:
    """Where `x` starts, if it counts up in ones along its only long axis."""
    first: Dim = 0
    while product(x.shape) in x.shape and x.lengths and x.dtype != "bool":
        match x.op:
            case Arange():
                return first
            case Reshape() | Permute() | Cast():
                pass
            case View(starts=starts, steps=steps) if set(steps) == {1}:
                first += sum(starts)
            case Add() | Sub() if isinstance(by := x.inputs[1].op, Literal):
                if isinstance(by.value, float) or magnitude(by.value) > _EXACT:
                    return None
                first += by.value if isinstance(x.op, Add) else -by.value
            case _:
                return None
        x = x.inputs[0]
    return None
