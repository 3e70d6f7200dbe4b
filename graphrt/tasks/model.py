"""A loaded model: its graph, and a program for each task, compiled on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, overload

import numpy as np

from graphrt.errors import InputError, ModelError
from graphrt.formats.settings import reading
from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.passes.precision import resolve_precision
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import LOADING, Loader
from graphrt.runtime.program import Program, resolve_threads
from graphrt.simd.targets import choose_target
from graphrt.tasks import embedding
from graphrt.tasks.answering import Answer, Answerer
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.classification import Classification
from graphrt.tasks.embedding import Recipe
from graphrt.tasks.filling import Filler, Filling
from graphrt.tasks.heads import no_head
from graphrt.tasks.ranking import Ranked
from graphrt.tasks.runner import Inputs, Runner, inputs_of
from graphrt.tasks.samples import SAMPLE_TEXTS
from graphrt.tasks.tagging import Entity, Tagger
from graphrt.tasks.texts import (
    Item,
    Texts,
    check_count,
    check_items,
    check_pairs,
    check_text,
    prefixed,
)

Names = str | Iterable[str]
Named = dict[str, Array]
Fillings = list[list[Filling]]


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "auto",
    threads: int | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    builder: str | os.PathLike[str] | None = None,
    lowercase: bool | None = None,
) -> Model:
    """Open a model by its hub name, its folder or its file (.grt, GGUF or ggml).

    `builder` is a Python file that defines it. `lowercase` is for files that do not record it.
    """
    precision = resolve_precision(precision, choose_target())  # Refused before a download.
    threads = resolve_threads(threads)
    return Model(
        Blueprint.open(model, revision, builder, lowercase), precision, threads, max_length
    )


class Model:
    """Safe to share between threads. One text in gives one result; an iterable gives many."""

    def __init__(
        self, blueprint: Blueprint, precision: str, threads: int, max_length: int | None
    ) -> None:
        self.blueprint, self.graph, self.labels = blueprint, blueprint.graph, blueprint.usage.labels
        self.precision, self.threads, self.target = precision, threads, choose_target()
        # What the checkpoint is most likely wanted for.
        self.task = next(
            task for task in ("classify", "tag", "answer", "embed") if task in self.graph.entries
        )
        self.max_length = _choose_length(blueprint, max_length)
        with reading(f"the tokenizer of {blueprint.path}"):
            self._tokenizer = Tokenizer(blueprint.pipeline, self.max_length)
            samples = self.samples() if precision != "f32" else []
        self.mask_token = self._tokenizer.mask_token
        self.loader = Loader(precision, self.target, threads, samples)
        self._runner = Runner(blueprint, self._tokenizer, self.loader)
        self._programs: dict[Hashable, Executable] = {}

    def __repr__(self) -> str:
        return f"<graphrt.Model {self.blueprint.name!r}, {self.precision} on {self.target.name}>"

    def embed(
        self,
        texts: Texts,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """float32 [texts, width]. None means what sentence-transformers does with this model."""
        usage, items = self.blueprint.usage, check_items(texts)
        prefix = embedding.choose_prompt(usage, prompt, prompt_name)
        recipe = Recipe.chosen(usage, pooling, normalize, dimensions, prompted=bool(prefix))
        program = self._program(recipe, lambda: embedding.graph_for(self.graph, recipe))
        width = fixed(program.signature.outputs["embedding"].shape[-1])
        width = embedding.choose_width(usage, dimensions, width)
        skipped = self._tokenizer.prompt_length(prefix) if recipe.skips else 0
        options = {"dimensions": [width], "skipped": [skipped]}
        vectors = np.empty((len(items), width), np.float32)

        def collect(chunk: range, outputs: list[Array]) -> None:
            for index, output in zip(chunk, outputs, strict=True):
                vectors[index] = output[:width]

        self._runner.run(
            program, prefixed(prefix, items), collect, lambda _, x: {**inputs_of(x), **options}
        )
        return vectors[0] if isinstance(texts, str) else vectors

    @overload
    def classify(self, texts: str) -> Classification: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[Item]) -> list[Classification]: ...
    def classify(self, texts: Texts) -> Any:
        """The best label and its score, and every label's."""
        items, finish = check_items(texts), partial(Classification.of, self.labels)
        return _like(texts, self._runner.map(self._entry("classify"), items, finish))

    def score(self, pairs: Iterable[Any]) -> Array:
        """A cross-encoder's float32 score for each pair."""
        self._require("score")
        prefix = embedding.choose_prompt(self.blueprint.usage, None, None)
        if np.iterable(pairs) and not isinstance(pairs, str):  # CrossEncoder takes lists too.
            pairs = [tuple(pair) if isinstance(pair, list) else pair for pair in pairs]
        items = prefixed(prefix, check_items(pairs))
        if single := [index for index, item in enumerate(items) if isinstance(item, str)]:
            raise InputError(f"item {single[0]} is one text; give a list of (query, document)")
        return np.array(
            self._runner.map(self._entry("score"), items, lambda row: row[0]), np.float32
        )

    def rerank(
        self, query: str, documents: Iterable[str], top_k: int | None = None
    ) -> list[Ranked]:
        """The documents' numbers and scores, best first."""
        check_text(query, "the query")
        top_k = None if top_k is None else check_count(top_k, "top_k")
        scores = self.score(check_pairs(query, documents))
        order = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [Ranked(index, float(scores[index])) for index in order]

    @overload
    def tag(self, texts: str) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Iterable[str]) -> list[list[Entity]]: ...
    def tag(self, texts: str | Iterable[str]) -> Any:
        """The entities in each text, which may be of any length."""
        items, tagger = check_items(texts, pairs=False), Tagger(self._tokenizer, self.labels)
        return _like(
            texts, self._runner.map_windows(self._entry("tag"), items, tagger.split, tagger.join)
        )

    @overload
    def answer(self, question: str, context: str) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def answer(self, question: Iterable[str], context: Iterable[str]) -> list[Answer]: ...
    def answer(self, question: str | Iterable[str], context: str | Iterable[str]) -> Any:
        """The best span of a context of any length. Either may be many, or both as many."""
        items, reader = check_pairs(question, context), Answerer(self._tokenizer)
        results = self._runner.map_windows(self._entry("answer"), items, reader.split, reader.join)
        return _like(context, results) if isinstance(question, str) else results

    @overload
    def fill_mask(self, text: str, top_k: int = 5) -> Fillings: ...  # type: ignore[overload-overlap]
    @overload
    def fill_mask(self, text: Iterable[Item], top_k: int = 5) -> list[Fillings]: ...
    def fill_mask(self, text: Texts, top_k: int = 5) -> Any:
        """For each mask, its likeliest tokens."""
        items, top_k, program = (
            check_items(text),
            check_count(top_k, "top_k"),
            self._entry("fill_mask"),
        )
        filler = Filler(self._tokenizer, top_k)
        return _like(text, self._runner.map(program, items, filler.best, filler.inputs))

    @overload
    def hidden_states(self, texts: str) -> Array: ...  # type: ignore[overload-overlap]
    @overload
    def hidden_states(self, texts: Iterable[Item]) -> list[Array]: ...
    def hidden_states(self, texts: Texts) -> Any:
        """float32 [tokens, width] for each text, from the last layer."""
        items = check_items(texts)
        return _like(texts, self._runner.map(self._entry("encode"), items, lambda rows: rows))

    @overload
    def tokenize(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def tokenize(self, texts: Iterable[Item]) -> list[list[int]]: ...
    def tokenize(self, texts: Texts) -> Any:
        """The ids that the model will see."""
        return _like(texts, [each.ids for each in self._runner.tokenize(check_items(texts))])

    @overload
    def intermediates(self, texts: str, names: Names) -> Named: ...  # type: ignore[overload-overlap]
    @overload
    def intermediates(self, texts: Iterable[Item], names: Names) -> list[Named]: ...
    def intermediates(self, texts: Texts, names: Names) -> Any:
        """Tensors from inside the model, by the names in `graph.names`. `*` matches anything."""
        graph = self.graph.tap(
            *([names] if isinstance(names, str) or not np.iterable(names) else names)
        )
        # Not cached on disk, where each choice of names would hold another copy of the weights.
        executable = self._program(frozenset(graph.outputs), lambda: graph, cached=False)
        inputs = self.inputs(texts)
        self._runner.verify()
        results = Program(executable, self.threads).run_batch(inputs)
        return _like(texts, [{name: each[name] for name in graph.outputs} for each in results])

    def inputs(self, texts: Texts) -> list[Inputs]:
        """What `graph` takes for each text."""
        encoded = self._runner.tokenize(check_items(texts))
        return [self._with_masks(each, self._tokenizer.mask_places(each)) for each in encoded]

    def samples(self, texts: Iterable[str] = SAMPLE_TEXTS) -> list[Inputs]:
        """What `graph` takes for a few hundred tokens of built-in text."""
        encoded = (each for each in map(self._tokenizer.encode, texts) if each.ids)
        return [self._with_masks(each, range(0, len(each.ids), 3)) for each in encoded]

    def _with_masks(self, encoded: Encoded, places: Iterable[int]) -> Inputs:
        masks = {"masks": list(places)} if "masks" in self.graph.inputs else {}
        return {**inputs_of(encoded), **masks}

    def _require(self, task: str) -> None:
        if task not in self.graph.entries:
            raise no_head(self.blueprint.name, task, self.blueprint.usage.absent)

    def _entry(self, name: str) -> Executable:
        self._require(name)
        return self._program(name, lambda: self.graph.select(name))

    def _program(
        self, key: Hashable, graph: Callable[[], Graph], cached: bool = True
    ) -> Executable:
        if key not in self._programs:
            with LOADING:
                if key not in self._programs:
                    self.blueprint.verify()
                    built = graph()
                    name = f"{self.blueprint.name}: {', '.join(built.outputs)}"
                    self._programs[key] = self.loader.load(built, name if cached else None)
                    self.blueprint.release()  # Packing may have read them all.
        return self._programs[key]


def _like(texts: object, results: list[Any]) -> Any:
    return results[0] if isinstance(texts, str) else results


def _choose_length(blueprint: Blueprint, asked: int | None) -> int:
    name, positions = blueprint.name, blueprint.usage.positions
    if asked is None:
        if limits := [limit for limit in (blueprint.usage.max_length, positions) if limit]:
            return min(limits)
        raise ModelError(f"{name} declares no limit on length; give max_length")
    if not isinstance(asked, int | np.integer):
        raise InputError(f"max_length must be a whole number, not {asked!r}")
    if positions is not None and asked > positions:
        raise InputError(f"max_length is {asked}, but {name} has {positions} positions")
    return int(asked)
