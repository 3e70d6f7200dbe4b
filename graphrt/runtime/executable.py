"""Object code in memory with the arrays that it reads, and one native run of it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphrt.codegen import abi
from graphrt.errors import InputError
from graphrt.graph.op import DTYPES, Array
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import evaluate, product
from graphrt.ops.lookups import out_of_range
from graphrt.runtime.memory import Shelf, allocate
from graphrt.runtime.pool import POOL, Crew, Offer
from graphrt.runtime.system import yield_address
from graphrt.simd.machine import Library
from graphrt.simd.targets import Target

Lengths = Mapping[str, int]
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
    sites: dict[int, str]  # Of the lookups that can fail.


class Executable:
    def __init__(
        self, image: Image, signature: Signature, arrays: Mapping[str, Array], target: Target
    ) -> None:
        self.image, self.signature = image, signature
        self.shared = {slot: arrays[key] for slot, key in image.shared.items()}
        self._library = Library(image.code, target)
        self.prepare = _PREPARE(self._library.address("prepare"))
        self.work = _WORK(self._library.address("work"))
        self._blank = np.zeros(abi.SLOTS + image.slots, np.int64)
        self._blank[abi.YIELD] = yield_address()
        for slot, array in self.shared.items():
            self._blank[abi.SLOTS + slot] = array.ctypes.data
        types = [*self.signature.inputs.values(), *self.signature.outputs.values()]
        self._sizes = {kind: product(kind.shape) for kind in types}

    def new_job(self, lengths: Sequence[Lengths], parts: int) -> Array:
        table = [each[name] for each in lengths for name in self.signature.lengths]
        job = np.concatenate([self._blank, np.array(table, np.int64)])
        job[abi.SEQUENCES], job[abi.PARTS], job[abi.BELL] = len(lengths), parts, POOL.bell_address
        return job

    def run(
        self, lengths: Sequence[Lengths], inputs: Mapping[str, Array], crew: Crew, first: int = 0
    ) -> dict[str, Array]:
        """Run a batch. Each input and output is a flat array of the sequences' parts, end to end.

        The lengths must have passed the signature's check. Errors count sequences from `first`.
        """
        job = self.new_job(lengths, crew.threads)
        for name, slot in self.image.inputs.items():
            array, kind = inputs[name], self.signature.inputs[name]
            size = sum(evaluate(self._sizes[kind], each) for each in lengths)
            assert (array.size, array.dtype) == (
                size,
                DTYPES[kind.dtype],
            ) and array.flags.c_contiguous
            job[abi.SLOTS + slot] = array.ctypes.data
        outputs = {}
        for name, slot in self.image.outputs.items():
            kind = self.signature.outputs[name]
            size = sum(evaluate(self._sizes[kind], each) for each in lengths)
            data, job[abi.SLOTS + slot] = allocate(size * DTYPES[kind.dtype].itemsize)
            outputs[name] = data.view(DTYPES[kind.dtype])

        arena = _ARENAS.take()
        job[abi.ARENA] = arena.address
        self.prepare(job.ctypes.data)
        if job[abi.ARENA_BYTES] > len(arena.data):
            arena = allocate(int(job[abi.ARENA_BYTES]))
            job[abi.ARENA] = arena.address
            self.prepare(job.ctypes.data)
        self.launch(job, crew, (inputs, outputs, arena))
        _ARENAS.put_back(arena)

        if job[abi.FAULTS]:
            site, sequence, index, limit = job[abi.FAULTS + 1 : abi.FAULTS + 5].tolist()
            raise out_of_range(f"item {first + sequence}, {self.image.sites[site]}", index, limit)
        return outputs

    def launch(self, job: Array, crew: Crew, memory: object) -> None:
        """Run a prepared job. Helpers keep it and its `memory` alive if the owner is stopped."""
        address, scratch_bytes = job.ctypes.data, int(job[abi.SCRATCH_BYTES])

        def work(heard: int) -> None:
            scratch = _SCRATCH.take(scratch_bytes)
            self.work(address, scratch.address, heard)
            _SCRATCH.put_back(scratch)

        def help(heard: int, _: object = (job, memory)) -> None:
            with contextlib.suppress(InputError):  # Out of memory: the owner manages alone.
                work(heard)

        if crew.threads == 1:
            return work(abi.OWNER)
        offer = Offer(crew, help)
        try:
            job[abi.SERIAL] = POOL.post(offer)
            return work(abi.OWNER)
        finally:
            POOL.withdraw(offer)
