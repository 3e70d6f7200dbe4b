"""The tasks that take an item as one sequence and give one row, before anything is compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from graphrt.errors import ModelError
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import fixed
from graphrt.tasks import embedding
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.classification import LOGITS
from graphrt.tasks.embedding import Recipe
from graphrt.tasks.heads import no_head


@dataclass(frozen=True)
class Readout:
    graph: Graph  # The same object each time, so that it can stand for its program.
    prefix: str = ""
    options: dict[str, int] = field(default_factory=dict)  # Inputs that all sequences share.
    kept: int | None = None

    @property
    def row(self) -> int:
        (output,) = self.graph.outputs.values()
        return fixed(output.shape[-1])

    @property
    def width(self) -> int:
        """How much of the row is the result."""
        return self.kept or self.row


@dataclass(frozen=True)
class Readouts:
    blueprint: Blueprint
    prompt_length: Callable[[str], int]
    _graphs: dict[Hashable, Graph]

    def embed(
        self,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Readout:
        usage = self.blueprint.usage
        self._require("embed")
        if usage.cross_encoder and pooling is None:
            raise ModelError(
                f"{self.blueprint.name} is a cross-encoder, which scores pairs of texts, so its "
                "vectors would mean nothing; use an embedder, or ask for a pooling (--pooling)"
            )
        prefix = embedding.choose_prompt(usage, prompt, prompt_name)
        recipe = Recipe.chosen(usage, pooling, normalize, dimensions, prompted=bool(prefix))
        graph = self._once(recipe, lambda whole: embedding.graph_for(whole, recipe))
        width = embedding.choose_width(usage, dimensions, Readout(graph).row)
        skipped = self.prompt_length(prefix) if recipe.skips else 0
        return Readout(graph, prefix, {"dimensions": width, "skipped": skipped}, width)

    def classify(self, raw: bool = False) -> Readout:
        """If `raw`, the scores are the head's logits."""
        labels = self.blueprint.usage.labels
        if len(set(labels)) < len(labels):
            raise ModelError(
                f"{self.blueprint.name} gives two of its outputs the same name, so their scores "
                "cannot be told apart; give each its own in the id2label of its config.json"
            )
        return Readout(self._logits("classify") if raw else self.entry("classify"))

    def score(self, raw: bool = False) -> Readout:
        usage = self.blueprint.usage  # An embedder's prompt is not for a head that it may have.
        prefix = embedding.choose_prompt(usage, None, None) if usage.cross_encoder else ""
        return Readout(self._logits("score") if raw else self.entry("score"), prefix)

    def entry(self, name: str) -> Graph:
        self._require(name)
        return self._once(name, lambda whole: whole.select(name))

    def _logits(self, task: str) -> Graph:
        self._require(task)
        return self._once(LOGITS, lambda x: x.with_outputs({"logits": x.names[LOGITS][0]}))

    def _once(self, key: Hashable, cut: Callable[[Graph], Graph]) -> Graph:
        if key not in self._graphs:
            self._graphs.setdefault(key, cut(self.blueprint.graph))  # Threads may race.
        return self._graphs[key]

    def _require(self, task: str) -> None:
        if task not in self.blueprint.graph.entries:
            raise no_head(self.blueprint.name, task, self.blueprint.usage.absent)
