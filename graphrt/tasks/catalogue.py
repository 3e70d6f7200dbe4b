"""Each thing that a model does, as a task. Its program is compiled when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import LOADING, Loader
from graphrt.tasks.answering import Answer, Answerer
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.classification import Classification
from graphrt.tasks.filling import Filler, Filling
from graphrt.tasks.readouts import Readout, Readouts
from graphrt.tasks.runner import Split, Task, inputs_of
from graphrt.tasks.tagging import Entity, Tagger
from graphrt.tasks.texts import Item, check_count, prefixed

T = TypeVar("T")


@dataclass(frozen=True)
class Catalogue:
    blueprint: Blueprint
    max_length: int
    loader: Loader
    cuts_left: bool | None = None  # In place of the tokenizer's own choice.
    _programs: dict[Hashable, Executable] = field(default_factory=dict)
    _graphs: dict[Hashable, Graph] = field(default_factory=dict)  # Those programs' keys.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        pipeline = self.blueprint.pipeline
        if self.cuts_left is not None:
            pipeline = replace(pipeline, cuts_left=self.cuts_left)
        return Tokenizer(pipeline, self.max_length)

    @cached_property
    def readouts(self) -> Readouts:
        return Readouts(self.blueprint, lambda x: self.tokenizer.prompt_length(x), self._graphs)

    def embed(self, *options: Any, **named: Any) -> tuple[Task[Array], int]:
        """With the vectors' width. It takes the options of `Readouts.embed`."""
        readout = self.readouts.embed(*options, **named)
        width = readout.width
        return self._whole(readout, lambda vector: vector[:width]), width

    def hidden_states(self, prefix: str = "") -> Task[Array]:
        return self._whole(Readout(self.readouts.entry("encode"), prefix), lambda rows: rows)

    def classify(self, raw: bool = False) -> Task[Classification]:
        labelled = partial(Classification.of, self.blueprint.usage.labels)
        return self._whole(self.readouts.classify(raw), labelled)

    def score(self, raw: bool = False) -> Task[float]:
        return self._whole(self.readouts.score(raw), lambda row: float(row[0]))

    def tag(self) -> Task[list[Entity]]:
        tagger = Tagger(self.tokenizer, self.blueprint.usage.labels)
        return Task(self._entry("tag"), tagger.split, tagger.join)

    def answer(self) -> Task[Answer]:
        reader = Answerer(self.tokenizer)
        return Task(self._entry("answer"), reader.split, reader.join)

    def fill_mask(self, top_k: int) -> Task[list[list[Filling]]]:
        top_k, program = check_count(top_k, "top_k"), self._entry("fill_mask")
        filler = Filler(self.tokenizer, top_k)
        return Task(program, filler.split, filler.join)

    def program(
        self,
        key: Hashable,
        graph: Callable[[], Graph],
        cached: bool = True,
        whole: Graph | None = None,
    ) -> Executable:
        if key not in self._programs:
            with LOADING:
                if key not in self._programs:
                    self.blueprint.verify()
                    name = self.blueprint.name if cached else None
                    self._programs[key] = self.loader.load(graph(), name, whole)
                    self.blueprint.release()  # Packing may have read them all.
        return self._programs[key]

    def _whole(self, readout: Readout, finish: Callable[[Any], T]) -> Task[T]:
        """A task that takes each text, pair or run of ids as one sequence."""
        options = {name: [value] for name, value in readout.options.items()}

        def split(item: Item | Encoded) -> Split:
            if not isinstance(item, Encoded):
                item = self.tokenizer.encode(prefixed(readout.prefix, item))
            return Split([{**inputs_of(item), **options}], cut=item.cut)

        return Task(self._compiled(readout.graph), split, lambda _, outputs: finish(outputs[0]))

    def _entry(self, name: str) -> Executable:
        return self._compiled(self.readouts.entry(name))

    def _compiled(self, graph: Graph) -> Executable:
        return self.program(graph, lambda: graph)
