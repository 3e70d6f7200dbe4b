"""Decide which tensors are stored. Every other one is computed inside the kernel that reads it.

Products claim their neighbours first. Then one walk from the outputs back tells each node how it
is read, and it joins its reader if that repeats no real work.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import Size, product
from graphrt.graph.sources import Source
from graphrt.graph.tensor import Tensor
from graphrt.ops.arithmetic import Copy
from graphrt.ops.kinds import Elementwise, Indexed, RowOp
from graphrt.ops.reductions import Reduce
from graphrt.ops.training import TotalProduct
from graphrt.ops.views import Reshape
from graphrt.passes.groups import DenseGroup, Group, RowGroup, home, is_free, merges_axes
from graphrt.passes.templates import claim_products

_DEEPEST = 48  # Of nodes computed one inside another; it bounds kernel size and recursion.


class Read(NamedTuple):
    """One way in which a kernel reads a tensor."""

    group: Group | None  # None is the caller.
    # The nodes on the way that moved the position, with the operand's number; None for a reader
    # that needs the tensor in memory.
    route: tuple[tuple[int, int], ...] | None
    in_row: bool = False  # Only ever in the row that a row kernel is working on.
    repeated: bool = False  # Each element, more than once.


Reads = dict[Read, int]  # With the depth of each.


def separate_outputs(graph: Graph) -> Graph:
    """Give each output memory that is not an input's, a constant's or another output's."""
    outputs: dict[str, Tensor] = {}
    for name, tensor in graph.outputs.items():
        taken = home(tensor) in set(map(home, outputs.values()))
        borrowed = taken or isinstance(home(tensor).op, Source) or not tensor.varies
        outputs[name] = Copy()(tensor) if borrowed else tensor
    return graph.with_outputs(outputs)


def fuse(graph: Graph, attention: str = "f32") -> list[Group]:
    """The graph's kernels, in an order in which they can run, with attention in this type."""
    claims = claim_products(graph, attention)
    reads: defaultdict[Tensor, Reads] = defaultdict(dict)
    for tensor in graph.outputs.values():
        reads[tensor][Read(None, None)] = 0

    groups: list[Group] = []
    for node in reversed(graph.nodes()):
        if isinstance(node.op, Source) or not reads[node]:
            continue
        inlined = node not in claims and _can_inline(node, reads[node])
        if inlined:
            places = reads[node]
        elif isinstance(node.op, Reshape):
            reads[node.inputs[0]] |= {Read(read.group, None): 0 for read in reads[node]}
            continue
        elif not node.varies:
            continue  # Worked out once, at load.
        elif group := claims.get(node):
            places = {Read(group, ()): 0}
        else:
            places = _host(node, reads[node])
        for group in dict.fromkeys(read.group for read in places):
            assert group is not None
            group.nodes.insert(0, node)
            if node is group.root:
                groups.insert(0, group)
            if node is group.root or not (inlined or node in claims):
                group.outputs.insert(0, node)
            if isinstance(group, RowGroup) and all(r.in_row for r in places if r.group is group):
                group.aligned.add(node)
        for read, depth in places.items():
            for position, operand in enumerate(node.inputs):
                onward = _onward(read, node, position, claims)
                reads[operand][onward] = max(depth + 1, reads[operand].get(onward, 0))
    return groups


def _can_inline(node: Tensor, reads: Reads) -> bool:
    if any(read.route is None for read in reads) or max(reads.values()) > _DEEPEST:
        return False
    if is_free(node):
        return not merges_axes(node)
    if not node.varies:
        return False
    first, *others = reads
    if isinstance(node.op, RowOp):
        return not others and first.in_row
    if sum(isinstance(dim, Size) for dim in node.shape) > 1 and not isinstance(node.op, Reduce):
        # Masks and biases: computing them again is better than memory that grows as n * n.
        # Not so for a reduction, whose loop would multiply those of its readers.
        return len({read.group for read in reads}) == len(reads)
    return not others and not first.repeated


def _host(node: Tensor, reads: Reads) -> Reads:
    """The row kernel that stores `node`: its first reader's if their rows match, or a new one."""
    if readers := [read.group for read in reads if read.group]:
        first = min(readers, key=lambda group: group.root.serial)
        read, *others = (read for read in reads if read.group is first)
        if read.in_row and not others and reads[read] <= _DEEPEST:
            return {read: reads[read]}
    return {Read(RowGroup(node), (), in_row=True): 0}


def _onward(read: Read, node: Tensor, position: int, claims: dict[Tensor, Group]) -> Read:
    """How an operand is read when `node` is read so."""
    group, operand = read.group, node.inputs[position]
    assert read.route is not None
    if isinstance(group, DenseGroup) and operand.varies is Varies.BY_SEQUENCE:
        return Read(group, () if claims.get(operand) is group else None)
    if isinstance(node.op, TotalProduct):
        return Read(group, None)
    if isinstance(node.op, Elementwise | RowOp):
        in_row = read.in_row and (operand.ndim, operand.shape[:-1]) == (node.ndim, node.shape[:-1])
        spread = isinstance(node.op, Elementwise) and product(operand.shape) != product(node.shape)
        # Within its own row, a tensor with one column is computed once, before the loop.
        return Read(group, read.route, in_row, not in_row and (read.repeated or spread))
    repeated = read.repeated or (isinstance(node.op, Indexed) and node.op.repeats(position))
    return Read(group, (*read.route, (node.serial, position)), False, repeated)
