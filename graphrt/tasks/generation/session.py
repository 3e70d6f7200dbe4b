"""One text's way through a decoder, with its cache kept in place from run to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from graphrt import ops
from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor, substituted
from graphrt.models.context import ONCE
from graphrt.runtime.executable import Executable
from graphrt.runtime.memory import Block, allocate
from graphrt.runtime.pool import Crew
from graphrt.tasks.catalogue import Catalogue


class Programs:
    """A decoder's graph, cut into what is done once for a source and what is done at each step."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self.graph = catalogue, catalogue.blueprint.graph
        self.vocabulary = fixed(self.graph.outputs["next"].shape[-1])
        self.row_bytes = {
            name: 4 * math.prod(map(fixed, self.graph.inputs[name].shape[1:]))
            for name in self.graph.states
        }
        self.once = {name: x for name, x in self.graph.names.items() if name.startswith(ONCE)}

    @cached_property
    def reading(self) -> Executable:
        whole = self.graph.select("generate")
        return self.catalogue.program("reading", lambda: whole.with_outputs(self.once), whole=whole)

    @cached_property
    def next(self) -> Executable:
        return self._stepping("next", "generate", lambda graph: graph.outputs["next"])

    @cached_property
    def logits(self) -> Executable:
        return self._stepping("logits", "logits", lambda graph: graph.outputs["logits"])

    @cached_property
    def surprises(self) -> Executable:
        """For each token, minus the logarithm of the probability of its target."""

        def surprise(graph: Graph) -> Tensor:
            logits, targets = graph.outputs["logits"], graph.input("targets", ["n"], "i32")
            return -ops.gather(ops.log_soft_max(logits), targets[:, None])

        return self._stepping("surprises", "logits", surprise)

    def _stepping(self, name: str, entry: str, result: Callable[[Graph], Tensor]) -> Executable:
        whole = self.graph.select(entry)

        def cut() -> Graph:
            graph = whole.with_outputs(whole.outputs)
            outputs = {name: result(graph)} | {
                state: graph.outputs[state] for state in graph.states
            }
            given = {x: graph.input(each, x.shape) for each, x in self.once.items()}
            return graph.with_outputs(
                dict(zip(outputs, substituted([*outputs.values()], given), strict=True))
            )

        return self.catalogue.program(name, cut, whole=whole)


class Session:
    def __init__(self, programs: Programs, source: Sequence[int] | None = None) -> None:
        self._programs, self._loader = programs, programs.catalogue.loader
        self.tokens: list[int] = []  # Those in the cache. Delete from the end to go back.
        self._caches: dict[str, Block] = {}
        self._capacity, self._lengths, self._given = 0, dict[str, int](), dict[str, Array]()
        if source is not None:
            self._lengths, self._given = {"m": len(source)}, {"source": np.array(source, np.int32)}
            self._given |= self._run(programs.reading, {}, {}) if programs.once else {}

    def feed(self, program: Executable, ids: Sequence[int], **more: Sequence[int]) -> Array:
        """Add tokens, and give the program's result for them, flat."""
        self._make_room(len(self.tokens) + len(ids))
        inputs = {name: np.array(x, np.int32) for name, x in {"ids": ids, **more}.items()}
        (result,) = self._run(program, {"n": len(ids), "past": len(self.tokens)}, inputs).values()
        if not np.isfinite(result).all():
            raise self._programs.catalogue.blueprint.not_finite()
        self.tokens += ids
        return result

    def _run(
        self, program: Executable, lengths: dict[str, int], inputs: dict[str, Array]
    ) -> dict[str, Array]:
        self._programs.catalogue.blueprint.verify()
        self._loader.verify()
        crew = Crew(self._loader.threads)
        try:
            return program.run(
                [lengths | self._lengths], inputs | self._given, crew, [0], self._caches
            )
        except InputError as error:
            raise InputError(str(error).removeprefix("item 0").lstrip(",: ")) from None

    def _make_room(self, rows: int) -> None:
        if rows > self._capacity:
            capacity = 2 * rows + 256  # Pages that are never touched cost nothing.
            for name, size in self._programs.row_bytes.items():
                block, used = allocate(capacity * size), len(self.tokens) * size
                if used:
                    block.data[:used] = self._caches[name].data[:used]
                self._caches[name] = block
            self._capacity = capacity
