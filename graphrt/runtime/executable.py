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
from graphrt.runtime.memory import Block, Shelf, allocate, roomy
from graphrt.runtime.pool import POOL, Crew, Offer
from graphrt.runtime.system import yield_address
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


class Port(NamedTuple):
    """An input or an output."""

    name: str
    word: int  # Where its address goes in a job.
    size: int  # Its number among the distinct sizes. A decoder has many ports, and few sizes.
    dtype: np.dtype[Any]


class Executable:
    def __init__(self, image: Image, signature: Signature, arrays: Mapping[str, Array]) -> None:
        self.image, self.signature = image, signature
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
        return lengths, {
            name: np.fromiter(itertools.chain(*[each[name] for each in batch]), DTYPES[x.dtype])
            for name, x in self.signature.inputs.items()
        }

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
        counts = [[evaluate(size, each) for each in lengths] for size in self._sizes]
        job = self.new_job(lengths, crew.threads)
        for name, word, size, dtype in self._inputs:
            if name in resident:
                job[word] = resident[name][0].address
                continue
            array = inputs[name]
            assert (array.size, array.dtype) == (sum(counts[size]), dtype)
            assert array.flags.c_contiguous
            job[word] = array.ctypes.data
        outputs = {}
        for name, word, size, dtype in self._outputs:
            if name in resident:
                job[word] = resident[name][0].address
                for block, count in zip(resident[name], counts[size], strict=False):
                    assert len(block.data) >= count * dtype.itemsize
                continue
            data, job[word] = allocate(sum(counts[size]) * dtype.itemsize)
            outputs[name] = data.view(dtype)

        apart = self._apart(resident, len(lengths))
        job[abi.APART] = 0 if apart is None else apart.ctypes.data
        arena = _ARENAS.take()
        job[abi.ARENA] = arena.address
        self.prepare(address_of(job))
        if job[abi.ARENA_BYTES] > len(arena.data):
            arena = roomy(job[abi.ARENA_BYTES])
            job[abi.ARENA] = arena.address
            self.prepare(address_of(job))
        self.launch(job, crew, (inputs, outputs, resident, apart, arena))
        _ARENAS.put_back(arena)

        if job[abi.FAULTS]:
            site, sequence, index, limit = job[abi.FAULTS + 1 : abi.FAULTS + 5]
            raise out_of_range(f"item {items[sequence]}, {self.image.sites[site]}", index, limit)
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
        assert self.separates(several)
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
