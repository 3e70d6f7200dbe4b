"""The verifier. Kernels check nothing but table indices, so all else is shown here to be safe.

`verify` checks a plan once, when it is compiled, and leaves a `Contract` with its code. That is
plain data and is cached with the code. It is held against the arrays when a program is loaded, and
against the lengths and buffers of each job.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphrt.errors import GraphError, InputError
from graphrt.graph.op import DTYPES, Array, Type
from graphrt.graph.signature import Signature, may_be_negative
from graphrt.graph.sizes import Dim, Monomial, Size, names_in, product, terms

if TYPE_CHECKING:
    from graphrt.graph.tensor import Tensor
    from graphrt.schedule.plan import Plan, Zone

Terms = Sequence[tuple[Monomial, int]]  # A size, as plain data.
_MOST_BYTES = 2**60  # Leaves room in an i64 for alignment, and for an export's spare half.


class Contract(NamedTuple):
    """What a plan's code assumes."""

    bindings: dict[int, str]  # For each slot that the caller fills, its type and element count.
    totals: list[int]  # The slots of outputs that all sequences add to.
    requirements: list[tuple[Terms, str]]  # Those that the passes added to the graph's own.
    bound: Terms  # On every size and offset of one sequence, in bytes. It grows with each length.

    def check_arrays(self, arrays: Mapping[int, Array]) -> None:
        """Alignment is free, as kernels assume none."""
        for slot, array in arrays.items():
            self._check_binding(slot, f"{array.size} of {array.dtype}")
            _require(array.flags.c_contiguous, f"the array for slot {slot} is not contiguous")

    def check_ports(self, slots: Mapping[str, int], types: Mapping[str, Type]) -> None:
        for name, slot in slots.items():
            self._check_binding(slot, _binding(types[name]) if name in types else "nothing")

    def _check_binding(self, slot: int, found: str) -> None:
        wanted = self.bindings.get(slot)
        _require(found == wanted, f"slot {slot} takes {wanted}, and was given {found}")

    def tightened(self, signature: Signature) -> Signature:
        """The signature that also refuses whatever lengths the plan cannot take."""
        more = {Size(tuple((tuple(x), n) for x, n in size)): who for size, who in self.requirements}
        return replace(signature, requirements=signature.requirements | more)

    def check_lengths(self, longest: Mapping[str, int], sequences: int) -> None:
        """No address can overflow in a job of so many sequences, with lengths up to these."""
        total = 0
        for names, count in self.bound:
            for name in names:
                count *= longest[name]
            total += count
        if total * sequences > _MOST_BYTES:
            lengths = ", ".join(f"{name} = {length}" for name, length in longest.items())
            raise InputError(f"this needs more memory than can be addressed, with {lengths}")


def check_input(name: str, array: Array | None, count: int, dtype: object) -> Array:
    if array is None or array.size != count or array.dtype != dtype or not array.flags.c_contiguous:
        raise InputError(f"input {name!r} must be a contiguous array of {count} {dtype}")
    return array


def check_room(
    name: str, blocks: Sequence[tuple[Array, int]], counts: Sequence[int], dtype: np.dtype[Any]
) -> None:
    """Memory that the caller keeps: one block for each sequence, or one for all, end to end."""
    if len(blocks) == 1:
        counts = [sum(counts)]
    elif len(blocks) != len(counts):
        raise InputError(f"{name!r} has {len(blocks)} blocks for {len(counts)} sequences")
    for (data, _), count in zip(blocks, counts, strict=True):
        if data.nbytes < count * dtype.itemsize:
            raise InputError(f"the memory of {name!r} has no room for {count} {dtype}")


def verify(plan: Plan, signature: Signature, scratch: Iterable[Dim]) -> Contract:
    """`scratch` has the bytes that each kernel reserves."""
    from graphrt.ops.training import Total

    nodes = {*plan.tensors, *(x for step in plan.steps for x in step.group.nodes)}
    bound = _bound(plan, nodes, scratch)
    _require(names_in(Size(tuple(bound))) <= set(signature.lengths), "a length has no input")
    lifetimes = _check_steps(plan)
    for zone in plan.zones:
        _check_zone(zone, plan.tensors, lifetimes)
    given = [*plan.inputs.values(), *plan.outputs.values(), *plan.shared]
    placed = [*given, *(slot for zone in plan.zones for slot in zone.offsets)]
    _require(sorted(placed) == list(range(len(plan.tensors))), "a slot has no place, or has two")
    return Contract(
        {slot: _binding(plan.tensors[slot].type) for slot in given},
        [slot for slot in plan.outputs.values() if isinstance(plan.tensors[slot].op, Total)],
        _requirements(nodes, signature),
        bound,
    )


def _check_steps(plan: Plan) -> dict[int, range]:
    """Each step finds its tensors in slots of their size. Gives the steps that each slot lives."""
    from graphrt.passes.groups import is_shared

    shared = set(plan.shared)
    given = shared | set(plan.inputs.values())
    lifetimes: dict[int, range] = {}
    for number, step in enumerate(plan.steps):
        operands = step.group.operands
        tensors = [*operands, *step.group.outputs]
        _require(len(tensors) == len(step.slots), f"step {number} lacks a slot")
        for position, (tensor, slot) in enumerate(zip(tensors, step.slots, strict=True)):
            fits = slot in range(len(plan.tensors)) and (
                _binding(tensor.type) == _binding(plan.tensors[slot].type)
            )
            _require(fits, f"{tensor!r} does not fit slot {slot}")
            if position >= len(operands):
                _require(slot not in given and slot not in lifetimes, f"slot {slot} is overwritten")
                lifetimes[slot] = range(number, number + 1)
            elif slot in lifetimes:
                lifetimes[slot] = range(lifetimes[slot].start, number + 1)
            else:
                _require(slot in given, f"slot {slot} is read before it is written")
                # Kernels move along any other tensor, from one sequence to the next.
                _require(slot not in shared or is_shared(tensor), f"slot {slot} is not shared")
    _require(set(plan.outputs.values()) <= set(lifetimes), "an output is never written")
    return lifetimes


def _check_zone(zone: Zone, tensors: Sequence[Tensor], lifetimes: Mapping[int, range]) -> None:
    """Each buffer lies inside its zone, and apart from all that are live with it."""
    from graphrt.schedule.plan import footprint

    _require(set(zone.offsets) <= set(lifetimes), "a buffer is never written")
    live: dict[int, range] = {}
    for slot in sorted(zone.offsets, key=lambda slot: lifetimes[slot].start):
        size, extent = footprint(tensors[slot])
        start, stop = zone.offsets[slot], zone.offsets[slot] + size
        inside = extent == zone.extent and 0 <= start <= stop <= zone.size
        _require(inside, f"slot {slot} lies outside its zone")
        live = {n: span for n, span in live.items() if lifetimes[slot].start in lifetimes[n]}
        apart = all(stop <= span.start or span.stop <= start for span in live.values())
        _require(apart, f"slot {slot} overlaps one that is in use")
        live[slot] = range(start, stop)


def _requirements(nodes: Iterable[Tensor], signature: Signature) -> list[tuple[Terms, str]]:
    """No axis is negative, and each view's start and steps stay inside what it views."""
    found: dict[Dim, str] = {}
    for node in sorted(nodes, key=lambda node: node.serial):
        for size in filter(may_be_negative, (*node.shape, *node.requires)):
            _require(isinstance(size, Size), f"{node!r} reaches outside its operand")
            _require(names_in(size) <= set(signature.lengths), "a length has no input")
            found.setdefault(size, node.op.name)
    return [(terms(size), who) for size, who in found.items() if size not in signature.requirements]


def _bound(plan: Plan, nodes: Iterable[Tensor], scratch: Iterable[Dim]) -> Terms:
    """The arena, the scratch and each tensor, stored or not, with all terms taken as positive."""
    sizes = [zone.extent * zone.size for zone in plan.zones] + list(scratch)
    sizes += [product(shape) * DTYPES[dtype].itemsize for shape, dtype in {x.type for x in nodes}]
    bound: Counter[Monomial] = Counter()
    for size in sizes:
        for names, count in terms(size):
            bound[names] += abs(count)
    if bound.total() > _MOST_BYTES:
        raise GraphError("the graph needs more memory than can be addressed")
    return sorted(bound.items())


def _binding(kind: Type) -> str:
    return f"{product(kind.shape)} of {DTYPES[kind.dtype]}"


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise GraphError(f"the program is not safe to run: {problem}")
