"""A compiled graph, as users call it: arrays in, arrays out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphrt.errors import InputError
from graphrt.graph.interpreter import refusing_excess
from graphrt.graph.op import DTYPES, Array
from graphrt.graph.sizes import evaluate, names_in, product
from graphrt.runtime.chunks import chunks
from graphrt.runtime.executable import Executable
from graphrt.runtime.memory import check_free
from graphrt.runtime.pool import POOL, Crew
from graphrt.runtime.system import available_cpus

MOST_THREADS = 1024


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return available_cpus()
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MOST_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return int(threads)


class Program:
    __slots__ = ("__weakref__", "_threads", "executable", "state")  # No other has any effect.

    def __init__(self, executable: Executable, threads: int) -> None:
        self.executable, self.threads = executable, threads
        # One entry per sequence of the batch. Clear it to start again; assign it to another
        # entry point's program to let that one carry on.
        self.state: list[dict[str, Array]] = []

    @property
    def threads(self) -> int:
        return self._threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._threads = resolve_threads(threads)

    def run(self, /, **inputs: Any) -> dict[str, Array]:
        """The outputs for one sequence."""
        return self.run_batch([inputs])[0]

    @refusing_excess()
    def run_batch(self, batch: Iterable[Mapping[str, Any]]) -> list[dict[str, Array]]:
        """The outputs for each sequence. Lengths may differ, and none affects another."""
        if not isinstance(batch, Iterable) or isinstance(batch, Mapping):
            raise InputError(f"a batch is a list of dicts of inputs, not {type(batch).__name__}")
        signature, items = self.executable.signature, list(batch)
        if not isinstance(self.state, list) or not all(isinstance(x, dict) for x in self.state):
            raise InputError("program.state must be a list, with a dict for each sequence")
        if self.state and len(self.state) != len(items):
            raise InputError(
                f"the program holds state for {len(self.state)} sequences but was given "
                f"{len(items)}; call program.state.clear() to start again"
            )
        states = self.state or [{} for _ in items]
        bound = []
        for index, (item, state) in enumerate(zip(items, states, strict=True)):
            if not isinstance(item, Mapping):
                raise InputError(
                    f"item {index} must be a dict of inputs, not {type(item).__name__}"
                )
            try:
                bound.append(signature.bind({**state, **item}))
            except InputError as error:
                raise InputError(f"item {index}: {error}" if len(items) > 1 else error) from None

        def run(chunk: range, crew: Crew) -> list[dict[str, Array]]:
            arrays, lengths = zip(*(bound[index] for index in chunk), strict=True)
            inputs = {n: np.concatenate([a[n].ravel() for a in arrays]) for n in signature.inputs}
            results: list[dict[str, Array]] = [{} for _ in chunk]
            for name, flat in self.executable.run(lengths, inputs, crew, chunk).items():
                for result, each in zip(results, lengths, strict=True):
                    shape = [evaluate(dim, each) for dim in signature.outputs[name].shape]
                    result[name], flat = (
                        flat[: math.prod(shape)].reshape(shape),
                        flat[math.prod(shape) :],
                    )
            return results

        # State may be long, but it is the new rows that go through the weights.
        fresh = names_in(
            tuple(x for name, x in signature.inputs.items() if name not in signature.states)
        )
        runs = chunks([max([1, *(lengths[name] for name in fresh)]) for _, lengths in bound])
        if len(runs) > 1:  # Each may fit, and yet not all their outputs.
            sizes = [product(x) * DTYPES[dtype].itemsize for x, dtype in signature.outputs.values()]
            check_free(sum(evaluate(size, lengths) for _, lengths in bound for size in sizes))
        results = [result for part in POOL.map(run, runs, self.threads) for result in part]
        if signature.states:
            self.state[:] = [
                state | {name: result.pop(name) for name in signature.states if name in result}
                for state, result in zip(states, results, strict=True)
            ]
        return results
