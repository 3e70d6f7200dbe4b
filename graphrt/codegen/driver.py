"""A plan as a module: its kernels, and the two entry points that abi.py describes.

There are no barriers to assemble at. Threads draw tickets, each for one part of one step, and a
ticket may start when all parts of the steps before it are done. So a job never waits for a thread
that has not turned up, and one that turns up late joins in.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from graphrt.codegen import abi
from graphrt.codegen.frame import Batch
from graphrt.codegen.kernels import Compiled, define_kernel, structure
from graphrt.graph.sizes import Dim, evaluate
from graphrt.graph.tensor import Tensor
from graphrt.schedule.plan import Plan
from graphrt.simd.kernel import Kernel
from graphrt.simd.module import Module
from graphrt.simd.targets import Target
from graphrt.simd.values import Pointer, Value

_TIME_UTC = 1


def generate(plan: Plan, lengths: Sequence[str], target: Target) -> tuple[Module, list[Dim]]:
    """With the bytes of scratch memory that each kernel reserves."""
    module = Module(target)
    kernels: dict[str, Compiled] = {}
    records, site = [], 0
    for step, name in zip(plan.steps, kernel_names(plan), strict=True):
        if name not in kernels:
            kernels[name] = define_kernel(module, name, step.group, lengths)
        records.append([list(kernels).index(name), site, *step.slots])
        site += len(step.group.nodes)

    def batch(k: Kernel, job: Pointer) -> Batch:
        return Batch(k, job, job + (abi.SLOTS + len(plan.tensors)), lengths)

    def prepare(k: Kernel, job: Pointer) -> None:
        _place_arena(batch(k, job), plan)
        _measure_scratch(batch(k, job), list(kernels.values()))

    def work(k: Kernel, job: Pointer, scratch: Pointer, heard: Value) -> None:
        _work(batch(k, job), list(kernels.values()), records, scratch, heard)

    module.define("prepare", ["i64*"], prepare, public=True)
    module.define("work", ["i64*", "u8*", "i64"], work, public=True)
    return module, [kernel.scratch_bytes for kernel in kernels.values()]


def kernel_names(plan: Plan) -> list[str]:
    """The function that each step calls."""
    known: dict[Hashable, int] = {}
    return [
        f"{step.group.template}_{known.setdefault(structure(step.group), len(known))}"
        for step in plan.steps
    ]


def sites(plan: Plan) -> list[Tensor]:
    """The nodes, as a fault record numbers them."""
    return [node for step in plan.steps for node in step.group.nodes]


def _place_arena(batch: Batch, plan: Plan) -> None:
    k, job = batch.k, batch.job
    used = k.index(0)
    for zone in plan.zones:
        units = batch.total(zone.extent)
        # Each distinct offset is given a line of slack, which pays for aligning it.
        ranks = {offset: rank for rank, offset in enumerate(sorted(set(zone.offsets.values())), 1)}
        rows = [(slot, offset, ranks[offset]) for slot, offset in zone.offsets.items()]
        table = k.module.table(k, list(itertools.chain(*rows)))
        with k.loop(0, 3 * len(rows), 3) as row:
            slot, offset, rank = (table[row + column] for column in range(3))
            start = job[abi.ARENA] + used + offset * units + rank * abi.ALIGNMENT
            job[slot + abi.SLOTS] = start & -abi.ALIGNMENT
        used += units * zone.size + len(ranks) * abi.ALIGNMENT
    job[abi.ARENA_BYTES] = used


def _measure_scratch(batch: Batch, kernels: Sequence[Compiled]) -> None:
    most = batch.k.var(0)
    with batch.each() as (_, lengths):
        for size in dict.fromkeys(kernel.scratch_bytes for kernel in kernels):
            most.value = batch.k.max(most.value, evaluate(size, lengths))
    batch.job[abi.SCRATCH_BYTES] = most.value


def _work(
    batch: Batch, kernels: list[Compiled], records: list[list[int]], scratch: Pointer, heard: Value
) -> None:
    k, job = batch.k, batch.job
    table = k.module.table(k, list(itertools.chain(*records)))
    starts = k.module.table(k, list(itertools.accumulate(map(len, records), initial=0)))
    parts, finished, bell = job[abi.PARTS], job + abi.FINISHED, k.pointer(job[abi.BELL], "i64")
    tickets, owner = parts * len(records), heard.equals(abi.OWNER)

    def wait(until: Callable[[Value], Value]) -> None:
        k.wait(until, lambda: k.call_address(job[abi.YIELD]))

    def stamp(ticket: Value, word: int) -> None:
        with k.when(job[abi.TRACE].differs(0), rarely=True):
            times = k.pointer(job[abi.TRACE], "i64") + ticket * abi.TRACE_WORDS
            k.call_address(job[abi.CLOCK], times + word, k.typed(_TIME_UTC, "i32"))
            times[4] = scratch.address

    with k.when(owner):
        bell[0] = job[abi.SERIAL]  # Rung here, when the owner has let go of Python's lock.
    with k.repeat() as leave_if:
        ticket = (job + abi.CLAIMED).advance()
        leave_if(ticket >= tickets)
        step, part = ticket // parts, ticket % parts
        wait(lambda _: finished.acquire() >= step * parts)
        record = table + starts[step]
        stamp(ticket, 0)
        for number in k.cases(record[0], range(len(kernels))):
            k.call(kernels[number].function, job, batch.table, record + 1, scratch, part)
        stamp(ticket, 2)
        finished.advance()
    with k.when(owner):
        wait(lambda _: finished.acquire() >= tickets)
    with k.when(~owner):
        wait(lambda spins: (bell.acquire() > heard) | (spins > abi.LINGER_SPINS))
