"""Where the time goes, from the clock readings that the step loop takes when asked."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphrt.codegen import abi
from graphrt.explain.costs import operations, traffic
from graphrt.explain.steps import Schedule, gist
from graphrt.graph.op import Array
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import evaluate
from graphrt.runtime.executable import Executable, Image, Job
from graphrt.runtime.pool import Crew
from graphrt.runtime.program import Program
from graphrt.runtime.system import clock_address

_SECONDS, _MOST_RUNS = 0.5, 101


class Traced(Executable):
    """Keeps each job's clock readings, as [step, part, word]."""

    def __init__(
        self, image: Image, signature: Signature, arrays: Mapping[str, Array], steps: int
    ) -> None:
        super().__init__(image, signature, arrays)
        self._steps = steps
        self.jobs: list[Array] = []

    def launch(self, job: Job, crew: Crew, memory: object) -> None:
        times = np.zeros((self._steps, job[abi.PARTS], abi.TRACE_WORDS), np.int64)
        job[abi.TRACE], job[abi.CLOCK] = times.ctypes.data, clock_address()
        super().launch(job, crew, (memory, times))
        self.jobs.append(times)


class Timing(NamedTuple):
    kernel: str
    does: str
    steps: int
    seconds: float
    share: float
    operations: int
    bytes: int

    @property
    def gops(self) -> float:
        return self.operations / max(self.seconds, 1e-9) / 1e9

    @property
    def gbs(self) -> float:
        return self.bytes / max(self.seconds, 1e-9) / 1e9


@dataclass(frozen=True)
class Profile:
    """The median of several runs. Each instant is shared among the steps running at it."""

    summary: str
    seconds: float
    steps: list[Timing]
    _times: Array  # [job, step, part, 3]: start and end in nanoseconds, and the thread's row.

    @property
    def kernels(self) -> list[Timing]:
        """The steps that share each kernel, added up. The slowest comes first."""
        totals: dict[str, Timing] = {}
        for step in self.steps:
            before = totals.get(step.kernel)
            sums: Any = map(sum, zip(before[2:], step[2:], strict=True)) if before else step[2:]
            totals[step.kernel] = Timing(step.kernel, step.does, *sums)
        return sorted(totals.values(), key=lambda total: -total.seconds)

    def __repr__(self) -> str:
        lines = [f"{'kernel':14}{'steps':>6}{'ms':>10}{'share':>8}{'GOP/s':>8}{'GB/s':>8}  does"]
        lines += [
            f"{t.kernel:14}{t.steps:6}{t.seconds * 1e3:10.3f}{t.share:8.1%}{t.gops:8,.0f}"
            f"{t.gbs:8.1f}  {t.does}"
            for t in self.kernels
        ]
        rest = self.seconds - sum(step.seconds for step in self.steps)
        gops = sum(step.operations for step in self.steps) / self.seconds / 1e9
        lines += [
            f"{'no kernel':20}{rest * 1e3:10.3f}{rest / self.seconds:8.1%}{'':16}  Python, waiting",
            f"{'all':14}{len(self.steps):6}{self.seconds * 1e3:10.3f}{1:8.1%}{gops:8,.0f}"
            f"{'':8}  {self.summary}",
        ]
        return "\n".join(lines)

    def chrome_trace(self) -> str:
        """JSON for Perfetto or chrome://tracing: one event for each part of each step."""
        events = [
            {"name": self.steps[step].kernel, "ph": "X", "pid": 0, "tid": thread}
            | {"ts": start / 1e3, "dur": (end - start) / 1e3}
            | {"args": {"does": self.steps[step].does, "chunk": job, "step": step, "part": part}}
            for job, steps in enumerate(self._times.tolist())
            for step, parts in enumerate(steps)
            for part, (start, end, thread) in enumerate(parts)
        ]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def profile(
    executable: Traced, schedule: Schedule, batch: Sequence[Mapping[str, Any]], threads: int
) -> Profile:
    runs: list[tuple[float, list[Array]]] = []
    while len(runs) < 2 or (sum(run[0] for run in runs[1:]) < _SECONDS and len(runs) <= _MOST_RUNS):
        program, executable.jobs = Program(executable, threads), []
        began = time.perf_counter()
        program.run_batch(batch)
        runs.append((time.perf_counter() - began, executable.jobs))
    timed = sorted(runs[1:], key=lambda run: run[0])  # The first only warms up.
    seconds, jobs = timed[len(timed) // 2]

    words = np.stack(jobs)
    spans = words[..., [0, 2]] * 10**9 + words[..., [1, 3]]
    spans -= spans.min()
    spent = _shared_out(spans).sum(axis=(0, 2)) / 1e9
    lengths = [executable.signature.bind(item)[1] for item in batch]
    totals = {name: sum(each[name] for each in lengths) for name in executable.signature.lengths}
    columns = {name: np.array([each[name] for each in lengths]) for name in totals}

    def total(dim: Any) -> int:
        return int(np.broadcast_to(evaluate(dim, columns), len(batch)).sum())

    steps = []
    for group, kernel, own in zip(schedule.groups, schedule.kernels, spent.tolist(), strict=True):
        each, once = traffic(group)
        work = total(operations(group)), total(each) + evaluate(once, totals) * len(jobs)
        steps.append(Timing(kernel, gist(group), 1, own, own / seconds, *work))
    sizes = [f"{len(batch):,} sequences", *(f"{name} = {n:,} in all" for name, n in totals.items())]
    summary = ", ".join([*sizes, f"{threads} threads"])
    rows = _thread_rows(spans, words[..., 4])
    return Profile(summary, seconds, steps, np.concatenate([spans, rows[..., None]], axis=-1))


def _shared_out(spans: Array) -> Array:
    """Each span's length, where time that n spans cover counts 1/n for each."""
    edges, places = np.unique(spans, return_inverse=True)
    starts, ends = np.moveaxis(places.reshape(spans.shape), -1, 0)
    begun, ended = (np.bincount(x.ravel(), minlength=len(edges)).cumsum() for x in (starts, ends))
    elapsed = np.r_[0, np.cumsum(np.diff(edges) / np.maximum(begun - ended, 1)[:-1])]
    return elapsed[ends] - elapsed[starts]  # type: ignore[no-any-return]


def _thread_rows(spans: Array, scratch: Array) -> Array:
    """A row for each part. One thread's stint on a job, known by its scratch, stays in one row."""
    rows, free_from = np.zeros_like(scratch), list[int]()
    stints = [(job, used == one) for job, used in enumerate(scratch) for one in np.unique(used)]
    for job, own in sorted(stints, key=lambda stint: spans[stint[0]][stint[1]].min()):
        start, end = spans[job][own].min(), spans[job][own].max()
        row = next((n for n, time in enumerate(free_from) if time <= start), len(free_from))
        free_from[row : row + 1], rows[job][own] = [end], row
    return rows
