"""Object code in memory with the arrays that it reads, and one native run of it."""

from __future__ import annotations

import ctypes
import itertools
from array import array as Words
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrt.codegen import abi
from graphrt.errors import InputError
from graphrt.graph.op import DTYPES, Array, Type
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import Dim, evaluate, product
from graphrt.ops.lookups import out_of_range
from graphrt.runtime.memory import Block, Shelf, allocate, claiming, roomy
from graphrt.runtime.pool import POOL, Crew, Offer
from graphrt.runtime.system import yield_address
from graphrt.schedule.verify import Contract, check_input, check_room
from graphrt.simd.machine import Library

Lengths = Mapping[str, int]
Job: TypeAlias = "Words[int]"
_ARENAS, _SCRATCH = Shelf(), Shelf()
_PREPARE = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)  # Too brief to be worth releasing the GIL.
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Image:
    """All that compiling produces, apart from the arrays."""

    code: bytes
    slots: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    shared: dict[int, str]  # The keys of the arrays that it reads.
    separable: list[int]  # The slots whose parts may lie apart; see abi.APART.
    sites: dict[int, str]  # Of the lookups that can fail.
    contract: Contract

    def __post_init__(self) -> None:
        object.__setattr__(self, "contract", Contract(*self.contract))  # The cache holds a list.

    def checked(self, signature: Signature, arrays: Mapping[str, Array]) -> Signature:
        """Hold the code to a graph and its arrays. Gives the signature that jobs must meet."""
        self.contract.check_arrays({slot: arrays[key] for slot, key in self.shared.items()})
        self.contract.check_ports(self.inputs, signature.inputs)
        self.contract.check_ports(self.outputs, signature.outputs)
        return self.contract.tightened(signature)


class Port(NamedTuple):
    """An input or an output."""

    name: str
    word: int  # Where its address goes in a job.
    size: int  # Its number among the distinct sizes. A decoder has many ports, and few sizes.
    dtype: np.dtype[Any]


class Executable:
    def __init__(self, image: Image, signature: Signature, arrays: Mapping[str, Array]) -> None:
        self.image, self.signature = image, image.checked(signature, arrays)
        self.shared = {slot: arrays[key] for slot, key in image.shared.items()}
        self._library = Library(image.code, abi.ENTRY_POINTS)
        self.prepare = _PREPARE(self._library.address("prepare"))
        self.work = _WORK(self._library.address("work"))
        self._blank = Words("q", [0] * (abi.SLOTS + image.slots))
        self._blank[abi.YIELD] = yield_address()
        for slot, array in self.shared.items():
            self._blank[abi.SLOTS + slot] = array.ctypes.data
        self._sizes: dict[Dim, int] = {}
        self._inputs = self._ports(image.inputs, signature.inputs)
        self._outputs = self._ports(image.outputs, signature.outputs)

    def _ports(self, slots: Mapping[str, int], types: Mapping[str, Type]) -> list[Port]:
        ports = []
        for name, slot in slots.items():
            size = self._sizes.setdefault(product(types[name].shape), len(self._sizes))
            ports.append(Port(name, abi.SLOTS + slot, size, DTYPES[types[name].dtype]))
        return ports

    def new_job(self, lengths: Sequence[Lengths], parts: int) -> Job:
        job = self._blank + Words(
            "q", [each[n] for each in lengths for n in self.signature.lengths]
        )
        job[abi.SEQUENCES], job[abi.PARTS], job[abi.BELL] = len(lengths), parts, POOL.bell_address
        return job

    def gather(
        self, batch: Sequence[Mapping[str, Sequence[float]]]
    ) -> tuple[list[dict[str, int]], dict[str, Array]]:
        """What `run` takes, from inputs of one axis or, as a list of one, none."""
        counted = {str(x.shape[0]): name for name, x in self.signature.inputs.items() if x.shape}
        lengths = [{length: len(each[name]) for length, name in counted.items()} for each in batch]
        try:
            return lengths, {
                name: np.fromiter(itertools.chain(*[x[name] for x in batch]), DTYPES[kind.dtype])
                for name, kind in self.signature.inputs.items()
            }
        except OverflowError as error:
            raise InputError(f"an id is outside the table: {error}") from None

    def run(
        self,
        lengths: Sequence[Lengths],
        inputs: Mapping[str, Array],
        crew: Crew,
        items: Sequence[int],
        resident: Mapping[str, Sequence[Block]] = {},
    ) -> dict[str, Array]:
        """Run a batch. Each input and output is a flat array of the sequences' parts, end to end.

        Errors call the sequences by their numbers in `items`. What is `resident` stays in the
        caller's memory: states, in a block for each sequence, and totals, in one that is added to.
        """
        for sequence, each in zip(items, lengths, strict=True):
            if problem := self.signature.unmet(each):
                raise InputError(f"item {sequence}: {problem}")
        longest = {name: max([each[name] for each in lengths]) for name in self.signature.lengths}
        self.image.contract.check_lengths(longest, len(lengths))
        job = self.new_job(lengths, crew.threads)
        outputs = self._bind(job, lengths, inputs, resident)
        apart = self._apart(resident, len(lengths))
        job[abi.APART] = 0 if apart is None else apart.ctypes.data

        arena = _ARENAS.take()
        job[abi.ARENA] = arena.address
        self.prepare(address_of(job))
        untouched = job[abi.SCRATCH_BYTES] * crew.threads + sum(x.nbytes for x in outputs.values())
        if job[abi.ARENA_BYTES] > len(arena.data):
            arena = roomy(job[abi.ARENA_BYTES])
            job[abi.ARENA] = arena.address
            untouched += job[abi.ARENA_BYTES]
            self.prepare(address_of(job))
        with claiming(untouched):
            self.launch(job, crew, (inputs, outputs, resident, apart, arena))
            _ARENAS.put_back(arena)
            del arena  # A job that is waiting for this memory must find it free.

        if job[abi.FAULTS]:
            site, sequence, index, limit = job[abi.FAULTS + 1 : abi.FAULTS + 5]
            raise out_of_range(f"item {items[sequence]}, {self.image.sites[site]}", index, limit)
        return outputs

    def _bind(
        self,
        job: Job,
        lengths: Sequence[Lengths],
        inputs: Mapping[str, Array],
        resident: Mapping[str, Sequence[Block]],
    ) -> dict[str, Array]:
        """Give each port its address. Returns the outputs that had to be allocated."""
        counts = [[evaluate(size, each) for each in lengths] for size in self._sizes]
        outputs = {}
        for ports in (self._inputs, self._outputs):
            for name, word, size, dtype in ports:
                if blocks := resident.get(name):
                    once = word - abi.SLOTS in self.image.contract.totals
                    check_room(name, blocks, counts[size][:1] if once else counts[size], dtype)
                    job[word] = blocks[0].address
                elif ports is self._inputs:
                    array = check_input(name, inputs.get(name), sum(counts[size]), dtype)
                    job[word] = array.ctypes.data
                else:
                    data, job[word] = allocate(sum(counts[size]) * dtype.itemsize)
                    outputs[name] = data.view(dtype)
        return outputs

    def separates(self, names: Container[str]) -> bool:
        """Whether a batch may have a block for each sequence of these states."""
        slots = {
            port.word - abi.SLOTS for port in self._inputs + self._outputs if port.name in names
        }
        return slots.issubset(self.image.separable)

    def _apart(self, resident: Mapping[str, Sequence[Block]], count: int) -> Array | None:
        if count == 1 or not (several := {x for x, blocks in resident.items() if len(blocks) > 1}):
            return None
        if not self.separates(several):
            raise InputError("this program needs its sequences' states to lie end to end")
        addresses = np.zeros((self.image.slots, count), np.int64)
        for name, word, *_ in self._inputs + self._outputs:
            if name in several:
                addresses[word - abi.SLOTS] = [block.address for block in resident[name]]
        return addresses

    def launch(self, job: Job, crew: Crew, memory: object) -> None:
        """Run a prepared job. Helpers keep it and its `memory` alive if the owner is stopped."""

        def work(heard: int, _: object = memory) -> None:
            scratch = _SCRATCH.take(job[abi.SCRATCH_BYTES])
            self.work(address_of(job), scratch.address, heard)
            _SCRATCH.put_back(scratch)

        if crew.threads == 1:
            return work(abi.OWNER)
        offer = Offer(crew, work)
        try:
            job[abi.SERIAL] = POOL.post(offer)
            return work(abi.OWNER)
        finally:
            POOL.withdraw(offer)


def address_of(job: Job) -> int:
    return job.buffer_info()[0]
