"""Walk the fused graph once, and give every stored tensor a slot and every slot a place.

A tensor that each sequence has its own of takes a fixed number of bytes per unit of an extent:
per sequence (extent 1), per token (n), per pair of tokens (n*n). A batch lays the sequences'
parts end to end. The arena has one zone per extent, so one plan serves every batch.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from graphrt.graph.graph import Graph
from graphrt.graph.op import DTYPES
from graphrt.graph.sizes import Dim, factor, product
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor
from graphrt.passes.groups import DenseGroup, Group, home, is_state
from graphrt.schedule.arena import Lifetime, place


@dataclass(frozen=True)
class Step:
    group: Group
    slots: list[int]  # Of the group's operands, then of its outputs.


@dataclass(frozen=True)
class Zone:
    extent: Dim
    size: int  # In bytes per unit of the extent, as are the offsets.
    offsets: dict[int, int]  # By slot.
    lifetimes: dict[int, Lifetime]


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    tensors: list[Tensor]  # By slot.
    inputs: dict[str, int]
    outputs: dict[str, int]
    shared: list[int]  # The slots of constants and parameters.
    zones: list[Zone]

    @property
    def separable(self) -> list[int]:
        """The slots of states that every kernel reads one sequence at a time."""
        dense = (step for step in self.steps if isinstance(step.group, DenseGroup))
        together = {slot for step in dense for slot in step.slots}
        return [n for n, x in enumerate(self.tensors) if is_state(x) and n not in together]


def footprint(tensor: Tensor) -> tuple[int, Dim]:
    """Bytes per unit, and the extent that counts the units."""
    return factor(product(tensor.shape) * DTYPES[tensor.dtype].itemsize)


def plan(graph: Graph, groups: list[Group]) -> Plan:
    slots: dict[Tensor, int] = {}
    written: dict[Tensor, int] = {}
    last_used: dict[Tensor, int] = {}
    steps = []
    for number, group in enumerate(groups):
        used = [*map(home, group.operands), *group.outputs]
        steps.append(Step(group, [slots.setdefault(tensor, len(slots)) for tensor in used]))
        written |= dict.fromkeys(group.outputs, number)
        last_used |= dict.fromkeys(used, number)

    inputs = {x.op.label: slot for x, slot in slots.items() if isinstance(x.op, Input)}
    outputs = {name: slots[home(tensor)] for name, tensor in graph.outputs.items()}
    shared = [s for x, s in slots.items() if x not in written and not isinstance(x.op, Input)]

    lifetimes: defaultdict[Dim, dict[int, Lifetime]] = defaultdict(dict)
    for tensor, first in written.items():
        if slots[tensor] not in outputs.values():
            size, extent = footprint(tensor)
            lifetimes[extent][slots[tensor]] = Lifetime(size, first, last_used[tensor])
    zones = [_zone(extent, members) for extent, members in lifetimes.items()]
    return Plan(steps, list(slots), inputs, outputs, shared, zones)


def _zone(extent: Dim, members: dict[int, Lifetime]) -> Zone:
    offsets = dict(zip(members, place(list(members.values())), strict=True))
    size = max(offsets[slot] + members[slot].size for slot in members)
    return Zone(extent, size, offsets, members)
