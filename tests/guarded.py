"""Run a program with every buffer in pages of its own, between pages that may not be touched.

A read or write past the end of any input, output, constant, arena buffer or scratch area kills
the process; a write before the start changes the poison there; and a read of anything unwritten
gives NaN.
"""

import ctypes
import mmap
import sys

import numpy as np

from graphrt.codegen import abi
from graphrt.graph.op import DTYPES
from graphrt.graph.sizes import evaluate
from graphrt.runtime.compiler import make_plan
from graphrt.runtime.executable import address_of
from graphrt.runtime.loader import compile
from graphrt.schedule.plan import footprint
from graphrt.simd.targets import choose_target

POISON = 0xFF


class Fenced:
    def __init__(self, size):
        room = -(-(size + 64) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
        pages[:room] = POISON
        self.before, self.data = pages[: room - size], pages[room - size : room]
        self.address = pages.ctypes.data + room - size
        if sys.platform != "win32":
            fence = ctypes.c_void_p(pages.ctypes.data + room)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0


def run_guarded(graph, batch, precision="f32", parts=3, program=None):
    """Each sequence's outputs: from fenced buffers, and from an ordinary run."""
    program = program or compile(graph, precision, threads=parts)
    executable, signature = program.executable, program.executable.signature
    planned = make_plan(graph.select(None), precision, choose_target())
    arrays, lengths = zip(*map(signature.bind, batch), strict=True)

    buffers = []
    for slot, tensor in enumerate(planned.tensors):
        size, extent = footprint(tensor)
        units = 1 if slot in planned.shared else sum(evaluate(extent, each) for each in lengths)
        buffers.append(Fenced(size * units))
    for slot, array in executable.shared.items():
        buffers[slot].data[:] = array.ravel().view(np.uint8)
    for name, slot in planned.inputs.items():
        buffers[slot].data[:] = np.concatenate([a[name].ravel() for a in arrays]).view(np.uint8)

    job = executable.new_job(lengths, parts)
    executable.prepare(address_of(job))
    for word, buffer in enumerate(buffers, abi.SLOTS):
        job[word] = buffer.address
    scratch = Fenced(int(job[abi.SCRATCH_BYTES]))
    executable.work(address_of(job), scratch.address, abi.OWNER)
    assert not job[abi.FAULTS]
    assert all((buffer.before == POISON).all() for buffer in [*buffers, scratch])

    results = [{} for _ in batch]
    for name, slot in planned.outputs.items():
        shape, dtype = signature.outputs[name]
        flat = buffers[slot].data.copy().view(DTYPES[dtype])
        for result, each in zip(results, lengths, strict=True):
            sizes = [evaluate(dim, each) for dim in shape]
            result[name], flat = np.split(flat, [int(np.prod(sizes))])
            result[name] = result[name].reshape(sizes)
    return results, program.run_batch(batch)
