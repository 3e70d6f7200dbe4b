"""How much arithmetic a step does, and how many bytes it moves."""

from __future__ import annotations

from graphrt.graph.op import DTYPES
from graphrt.graph.sizes import Dim, product
from graphrt.graph.tensor import Tensor
from graphrt.ops.lookups import Gather, GetRows
from graphrt.ops.products import Product
from graphrt.passes.groups import Group, is_free, is_shared


def operations(group: Group) -> Dim:
    """Per sequence: two for each multiply-add of a product, and one for any other op's element."""
    total: Dim = 0
    for node in group.nodes:
        if isinstance(node.op, Product):
            total += product((2, *node.shape, node.op.depth(*node.inputs)))
        elif not is_free(node):
            total += product(node.inputs[0].shape if node.op.family == "row" else node.shape)
    return total


def traffic(group: Group) -> tuple[Dim, Dim]:
    """The bytes that a step reads and writes: for each sequence, and once for them all."""
    each: Dim = sum(map(_bytes, group.outputs))
    once: Dim = 0
    for x in group.operands:
        if lookups := _lookups_in(x, group):
            each += sum(product(node.shape) for node in lookups) * DTYPES[x.dtype].itemsize
        elif is_shared(x):
            once += _bytes(x)
        else:
            each += _bytes(x)
    return each, once


def _lookups_in(table: Tensor, group: Group) -> list[Tensor]:
    """Only the rows that these choose are read."""
    views, found = {table}, []
    for node in group.nodes:
        if node.inputs and node.inputs[0] in views:
            if is_free(node):
                views.add(node)
            elif isinstance(node.op, GetRows | Gather):
                found.append(node)
    return found


def _bytes(x: Tensor) -> Dim:
    return product(x.shape) * DTYPES[x.dtype].itemsize
