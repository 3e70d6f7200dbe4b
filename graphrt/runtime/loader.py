"""Get a graph's executable: from the cache if it is there, else from the compiler."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphrt.errors import InputError, ModelError
from graphrt.graph.graph import Graph, check_graph
from graphrt.graph.op import Array, is_foreign
from graphrt.graph.signature import Signature
from graphrt.graph.sources import Stored
from graphrt.passes.precision import Calibration, resolve_precision
from graphrt.runtime import cache
from graphrt.runtime.executable import Executable, Image
from graphrt.runtime.program import Program, resolve_threads
from graphrt.runtime.system import around_fork, lock_in_memory
from graphrt.simd.targets import Target, choose_target, host_targets

# Held across a fork too, so that no child inherits LLVM in the middle of a job.
LOADING = threading.RLock()
around_fork(before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release)


def compile(
    graph: Graph,
    precision: str = "f32",
    *,
    entry: str | None = None,
    threads: int | None = None,
    target: str | None = None,
    samples: Sequence[Mapping[str, Any]] = (),
) -> Program:
    """Compile a graph, or one of its entry points. `samples` are typical inputs, for integers."""
    loader = Loader.of(precision, threads, target, samples)
    graph = check_graph(graph).select(entry)
    _check_samples(Signature.of(graph), samples)
    program = Program(loader.load(graph), loader.threads)
    if samples and loader.precision != "f32":
        _check_one_runs(program, samples)
    return program


def _check_one_runs(program: Program, samples: Sequence[Mapping[str, Any]]) -> None:
    """Calibration skips a sample with an index out of range, and may so have had none."""
    problems = []
    for sample in samples:
        try:
            program.run_batch([sample])
            return program.state.clear()
        except InputError as error:
            problems.append(error)
    raise InputError(f"the graph can run on none of the samples: {problems[0]}")


def _check_samples(signature: Signature, samples: Sequence[Mapping[str, Any]]) -> None:
    problems = [signature.unmet(signature.bind(sample)[1]) for sample in samples]
    if problems and all(problems):
        raise InputError(f"the graph can run on none of the samples: {problems[0]}")


@dataclass
class Loader:
    """Loads graphs that have weights in common, and packs each weight once."""

    precision: str
    target: Target
    threads: int
    samples: Sequence[Mapping[str, Any]]
    locks: bool = False  # Whether to pin what programs read in RAM.
    _arrays: dict[str, Array] = field(init=False, default_factory=dict)
    _maps: list[mmap.mmap] = field(init=False, default_factory=list)

    @staticmethod
    def of(
        precision: str = "f32",
        threads: int | None = None,
        target: str | None = None,
        samples: Sequence[Mapping[str, Any]] = (),
    ) -> Loader:
        """From options as a user gives them."""
        if not isinstance(samples, Sequence) or not all(isinstance(x, Mapping) for x in samples):
            raise InputError("samples must be a list of dicts of inputs, as run_batch takes")
        machine = choose_target(target)
        return Loader(
            resolve_precision(precision, machine), machine, resolve_threads(threads), samples
        )

    def load(
        self, graph: Graph, cached_as: str | None = None, whole: Graph | None = None
    ) -> Executable:
        """With `cached_as`, the name under which to list it, the result goes through the cache.

        If the graph was cut from a `whole`, it is that which the samples are for.
        """
        with LOADING:
            image, arrays = self.image(graph, cached_as, whole)
            executable = Executable(image, Signature.of(graph), arrays)
            if self.locks:
                lock_in_memory(arrays.values())
            return executable

    def image(
        self, graph: Graph, cached_as: str | None = None, whole: Graph | None = None
    ) -> tuple[Image, dict[str, Array]]:
        """A graph's object code, and the arrays that it reads."""
        with LOADING:
            self.verify()
            stored = {x.key: x.op.array for x in graph.nodes() if isinstance(x.op, Stored)}
            self._arrays |= stored
            options = (
                self.precision,
                self.target,
                self._used_samples,
                self.foreign_code(graph),
                whole and [x.key for x in whole.outputs.values()],
            )
            key = cache.key(graph, options) if cached_as else None
            image = cache.fetch(key, self._arrays, self._maps) if key else None
            if image is None:
                image = self._compile(graph, whole or graph)
                if key:
                    made = {k: self._arrays[k] for k in image.shared.values() if k not in stored}
                    label = f"{cached_as}: {next(iter(graph.outputs))}"
                    cache.store(key, f"{label}, {self.precision}, {self.target.name}", image, made)
            return image, {key: self._arrays[key] for key in image.shared.values()}

    @property
    def _used_samples(self) -> Sequence[Mapping[str, Any]]:
        return () if self.precision == "f32" else self.samples

    def verify(self) -> None:
        """Raise if a cache entry was cut under its map, where a read would kill the process."""
        if any(pages.size() < len(pages) for pages in self._maps):
            raise ModelError("a file in graphrt's cache was cut while in use; load the model again")

    def foreign_code(self, graph: Graph) -> list[str]:
        """The lowering of each op that a user defined. A faulty one is reported from here."""
        nodes = (node for node in graph.nodes() if is_foreign(type(node.op)))
        uses = {repr((x.op.recipe, [operand.type for operand in x.inputs])): x for x in nodes}
        if not uses:
            return []
        from graphrt.codegen.kernels import lowering

        return [lowering(node, self.target) for node in uses.values()]

    def calibrations(self, graph: Graph) -> dict[str, Calibration]:
        from graphrt.runtime.compiler import calibrate

        runnable = self.target if self.target in host_targets() else host_targets()[0]
        return calibrate(graph, self._used_samples, runnable, self.threads)

    def _compile(self, graph: Graph, whole: Graph) -> Image:
        from graphrt.runtime.compiler import make_image, make_plan

        signature = Signature.of(graph)  # First, as it refuses sizes that are out of all reach.
        planned = make_plan(graph, self.precision, self.target, self.calibrations(whole))
        return make_image(planned, signature, self.target, self._arrays)
