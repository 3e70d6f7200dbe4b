"""Each thing that a model does, as a task. Its program is compiled when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import LOADING, Loader
from graphrt.tasks import embedding
from graphrt.tasks.answering import Answer, Answerer
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.classification import LOGITS, Classification
from graphrt.tasks.embedding import Recipe
from graphrt.tasks.filling import Filler, Filling
from graphrt.tasks.heads import no_head
from graphrt.tasks.runner import Inputs, Split, Task, inputs_of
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

    @cached_property
    def tokenizer(self) -> Tokenizer:
        pipeline = self.blueprint.pipeline
        if self.cuts_left is not None:
            pipeline = replace(pipeline, cuts_left=self.cuts_left)
        return Tokenizer(pipeline, self.max_length)

    def embed(
        self,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> tuple[Task[Array], int]:
        """With the vectors' width."""
        self._require("embed")
        usage, graph = self.blueprint.usage, self.blueprint.graph
        prefix = embedding.choose_prompt(usage, prompt, prompt_name)
        recipe = Recipe.chosen(usage, pooling, normalize, dimensions, prompted=bool(prefix))
        program = self.program(recipe, lambda: embedding.graph_for(graph, recipe))
        width = fixed(program.signature.outputs["embedding"].shape[-1])
        width = embedding.choose_width(usage, dimensions, width)
        skipped = self.tokenizer.prompt_length(prefix) if recipe.skips else 0
        options = {"dimensions": [width], "skipped": [skipped]}
        return self._whole(program, lambda vector: vector[:width], prefix, options), width

    def hidden_states(self, prefix: str = "") -> Task[Array]:
        return self._whole(self._entry("encode"), lambda rows: rows, prefix)

    def classify(self, raw: bool = False) -> Task[Classification]:
        """If `raw`, the scores are the head's logits."""
        labelled = partial(Classification.of, self.blueprint.usage.labels)
        return self._whole(self._logits("classify") if raw else self._entry("classify"), labelled)

    def score(self, raw: bool = False) -> Task[float]:
        prefix = embedding.choose_prompt(self.blueprint.usage, None, None)
        program = self._logits("score") if raw else self._entry("score")
        return self._whole(program, lambda row: float(row[0]), prefix)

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
                    built = graph()
                    name = f"{self.blueprint.name}: {next(iter(built.outputs))}"
                    self._programs[key] = self.loader.load(built, name if cached else None, whole)
                    self.blueprint.release()  # Packing may have read them all.
        return self._programs[key]

    def _whole(
        self,
        program: Executable,
        finish: Callable[[Any], T],
        prefix: str = "",
        options: Inputs | None = None,
    ) -> Task[T]:
        """A task that takes each text, pair or run of ids as one sequence."""

        def split(item: Item | Encoded) -> Split:
            if not isinstance(item, Encoded):
                item = self.tokenizer.encode(prefixed(prefix, item))
            return Split([{**inputs_of(item), **(options or {})}], cut=item.cut)

        return Task(program, split, lambda _, outputs: finish(outputs[0]))

    def _entry(self, name: str) -> Executable:
        self._require(name)
        return self.program(name, lambda: self.blueprint.graph.select(name))

    def _logits(self, task: str) -> Executable:
        self._require(task)
        graph = self.blueprint.graph
        return self.program(LOGITS, lambda: graph.with_outputs({"logits": graph.names[LOGITS][0]}))

    def _require(self, task: str) -> None:
        if task not in self.blueprint.graph.entries:
            raise no_head(self.blueprint.name, task, self.blueprint.usage.absent)
