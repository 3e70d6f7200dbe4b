"""One text's way through a decoder, with its cache kept in place from run to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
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

_SINKS = 4  # The first tokens, on which attention rests when it needs none (Xiao et al., 2023).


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

    @cached_property
    def batches(self) -> bool:
        """Whether `next` can take several sessions at once."""
        return self.next.separates(self.row_bytes)

    def run(
        self,
        program: Executable,
        lengths: Sequence[Mapping[str, int]],
        inputs: Mapping[str, Array],
        caches: Mapping[str, Sequence[Block]],
    ) -> dict[str, Array]:
        loader = self.catalogue.loader
        self.catalogue.blueprint.verify()
        loader.verify()
        try:
            return program.run(lengths, inputs, Crew(loader.threads), [0] * len(lengths), caches)
        except InputError as error:
            raise InputError(str(error).removeprefix("item 0").lstrip(",: ")) from None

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
        self._programs = programs
        self.tokens: list[int] = []  # Those in the cache. Delete from the end to go back.
        self._caches: dict[str, Block] = {}
        self._capacity, self._lengths, self._given = 0, dict[str, int](), dict[str, Array]()
        if source is not None:
            self._lengths, self._given = {"m": len(source)}, {"source": np.array(source, np.int32)}
            if programs.once:
                self._given |= programs.run(programs.reading, [self._lengths], self._given, {})

    def feed(self, program: Executable, ids: Sequence[int], **more: Sequence[int]) -> Array:
        """Add tokens, and give the program's result for them, flat."""
        return Session.feed_each(program, {self: ids}, **more)

    @staticmethod
    def feed_each(
        program: Executable, runs: Mapping[Session, Sequence[int]], **more: Sequence[int]
    ) -> Array:
        """In one pass over the weights. If it fails, no session has changed."""
        first, lengths = next(iter(runs)), []
        for session, ids in runs.items():
            session._make_room(len(session.tokens) + len(ids))
            lengths.append({"n": len(ids), "past": len(session.tokens)} | session._lengths)
        new = {"ids": [token for ids in runs.values() for token in ids], **more}
        inputs = {name: np.array(x, np.int32) for name, x in new.items()}
        for name, own in first._given.items():
            inputs[name] = own if len(runs) == 1 else np.concatenate([x._given[name] for x in runs])
        caches = {name: [session._caches[name] for session in runs] for name in first._caches}
        (result,) = first._programs.run(program, lengths, inputs, caches).values()
        if not np.isfinite(result).all():
            raise first._programs.catalogue.blueprint.not_finite()
        for session, ids in runs.items():
            session.tokens += ids
        return result

    def shifted(self, waiting: list[int], context: int) -> list[int]:
        """Keep the sinks, and give the latest half of a context to be run again after them.

        That costs one token of prompt for each that is generated, and suits any kind of position.
        """
        tokens, sinks = self.tokens + waiting, min(_SINKS, context // 4)
        room = context - sinks
        latest = tokens[len(tokens) - min(max(room // 2, len(waiting)), room) :]
        del self.tokens[sinks:]
        return tokens[len(self.tokens) : sinks] + latest

    def _make_room(self, rows: int) -> None:
        if rows > self._capacity:
            capacity = 2 * rows + 256  # Pages that are never touched cost nothing.
            for name, size in self._programs.row_bytes.items():
                block, used = allocate(capacity * size), len(self.tokens) * size
                if used:
                    block.data[:used] = self._caches[name].data[:used]
                self._caches[name] = block
            self._capacity = capacity
