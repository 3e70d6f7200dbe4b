"""A loaded model: its graph, and a program for each task, compiled on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, overload

import numpy as np

from graphrt.errors import InputError, ModelError
from graphrt.formats.settings import reading
from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.op import Array
from graphrt.passes.precision import resolve_precision
from graphrt.runtime.loader import Loader
from graphrt.runtime.program import Program, resolve_threads
from graphrt.simd.targets import choose_target
from graphrt.tasks.answering import Answer
from graphrt.tasks.blueprint import Address, Blueprint
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.classification import Classification
from graphrt.tasks.filling import Filling
from graphrt.tasks.ranking import Ranked, best_first
from graphrt.tasks.runner import Inputs, Runner, about, inputs_of
from graphrt.tasks.samples import SAMPLE_TEXTS
from graphrt.tasks.tagging import Entity
from graphrt.tasks.texts import (
    Item,
    Texts,
    check_count,
    check_items,
    check_pairs,
    check_text,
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
    resolve_precision(precision, choose_target())  # Bad options are refused before a download.
    resolve_threads(threads)
    return Model(
        Blueprint.open(model, revision, builder, lowercase), precision, threads, max_length
    )


class Model:
    """Safe to share between threads. One text in gives one result; an iterable gives many."""

    def __init__(
        self, blueprint: Blueprint, precision: str, threads: int | None, max_length: int | None
    ) -> None:
        self.blueprint, self.graph, self.labels = blueprint, blueprint.graph, blueprint.usage.labels
        self._asked_threads, self.threads = threads, resolve_threads(threads)
        self.target = choose_target()
        self.precision = precision = resolve_precision(precision, self.target)
        # What the checkpoint is most likely wanted for.
        self.task = next(
            task for task in ("classify", "tag", "answer", "embed") if task in self.graph.entries
        )
        self.max_length = _choose_length(blueprint, max_length)
        with reading(f"the tokenizer of {blueprint.path}"):
            self._tokenizer = Tokenizer(blueprint.pipeline, self.max_length)
            samples = self.samples() if precision != "f32" else []
        self.mask_token = self._tokenizer.mask_token
        self.loader = Loader(precision, self.target, self.threads, samples)
        self.tasks = Catalogue(blueprint, self._tokenizer, self.loader)
        self.runner = Runner(blueprint, self.loader, self.max_length)

    def __repr__(self) -> str:
        return f"<graphrt.Model {self.blueprint.name!r}, {self.precision} on {self.target.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A few hundred bytes that say how to load it again."""
        options = (self.precision, self._asked_threads, self.max_length)
        return _reloaded, (self.blueprint.address, self.blueprint.fingerprint, *options)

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
        items = check_items(texts)
        task, width = self.tasks.embed(pooling, normalize, prompt, prompt_name, dimensions)
        self.runner.run(task, items, vectors := np.empty((len(items), width), np.float32))
        return vectors[0] if isinstance(texts, str) else vectors

    @overload
    def classify(self, texts: str) -> Classification: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[Item]) -> list[Classification]: ...
    def classify(self, texts: Texts) -> Any:
        """The best label and its score, and every label's."""
        items = check_items(texts)
        return _like(texts, self.runner.map(self.tasks.classify(), items))

    def score(self, pairs: Iterable[Any]) -> Array:
        """A cross-encoder's float32 score for each pair."""
        task = self.tasks.score()
        if np.iterable(pairs) and not isinstance(pairs, str):  # CrossEncoder takes lists too.
            pairs = [tuple(pair) if isinstance(pair, list) else pair for pair in pairs]
        items = check_items(pairs)
        if single := [index for index, item in enumerate(items) if isinstance(item, str)]:
            raise InputError(f"item {single[0]} is one text; give a list of (query, document)")
        return np.array(self.runner.map(task, items), np.float32)

    def rerank(
        self, query: str, documents: Iterable[str], top_k: int | None = None
    ) -> list[Ranked]:
        """The documents' numbers and scores, best first."""
        check_text(query, "the query")
        top_k = None if top_k is None else check_count(top_k, "top_k")
        return best_first(self.score(check_pairs(query, documents)), top_k)

    @overload
    def tag(self, texts: str) -> list[Entity]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Iterable[str]) -> list[list[Entity]]: ...
    def tag(self, texts: str | Iterable[str]) -> Any:
        """The entities in each text, which may be of any length."""
        items = check_items(texts, pairs=False)
        return _like(texts, self.runner.map(self.tasks.tag(), items))

    @overload
    def answer(self, question: str, context: str) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def answer(self, question: Iterable[str], context: Iterable[str]) -> list[Answer]: ...
    def answer(self, question: str | Iterable[str], context: str | Iterable[str]) -> Any:
        """The best span of a context of any length. Either may be many, or both as many."""
        items = check_pairs(question, context)
        results = self.runner.map(self.tasks.answer(), items)
        return _like(context, results) if isinstance(question, str) else results

    @overload
    def fill_mask(self, text: str, top_k: int = 5) -> Fillings: ...  # type: ignore[overload-overlap]
    @overload
    def fill_mask(self, text: Iterable[Item], top_k: int = 5) -> list[Fillings]: ...
    def fill_mask(self, text: Texts, top_k: int = 5) -> Any:
        """For each mask, its likeliest tokens."""
        items = check_items(text)
        return _like(text, self.runner.map(self.tasks.fill_mask(top_k), items))

    @overload
    def hidden_states(self, texts: str) -> Array: ...  # type: ignore[overload-overlap]
    @overload
    def hidden_states(self, texts: Iterable[Item]) -> list[Array]: ...
    def hidden_states(self, texts: Texts) -> Any:
        """float32 [tokens, width] for each text, from the last layer."""
        items = check_items(texts)
        return _like(texts, self.runner.map(self.tasks.hidden_states(), items))

    @overload
    def tokenize(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def tokenize(self, texts: Iterable[Item]) -> list[list[int]]: ...
    def tokenize(self, texts: Texts) -> Any:
        """The ids that the model will see."""
        return _like(texts, [each.ids for each in self._encoded(texts)])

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
        executable = self.tasks.program(frozenset(graph.outputs), lambda: graph, cached=False)
        inputs = self.inputs(texts)
        self.runner.verify()
        results = Program(executable, self.threads).run_batch(inputs)
        return _like(texts, [{name: each[name] for name in graph.outputs} for each in results])

    def inputs(self, texts: Texts) -> list[Inputs]:
        """What `graph` takes for each text."""
        encoded = self._encoded(texts)
        return [self._with_masks(each, self._tokenizer.mask_places(each)) for each in encoded]

    def samples(self, texts: Iterable[str] = SAMPLE_TEXTS) -> list[Inputs]:
        """What `graph` takes for a few hundred tokens of built-in text."""
        encoded = (each for each in map(self._tokenizer.encode, texts) if each.ids)
        return [self._with_masks(each, range(0, len(each.ids), 3)) for each in encoded]

    def _with_masks(self, encoded: Encoded, places: Iterable[int]) -> Inputs:
        masks = {"masks": list(places)} if "masks" in self.graph.inputs else {}
        return {**inputs_of(encoded), **masks}

    def _encoded(self, texts: Texts) -> list[Encoded]:
        items = enumerate(check_items(texts))
        encoded = [about(index, self._tokenizer.encode, item) for index, item in items]
        self.runner.report_cuts(sum(each.cut for each in encoded), len(encoded))
        return encoded


@lru_cache(maxsize=4)  # A worker is sent the model again with each of its jobs.
def _reloaded(address: Address, fingerprint: str, *options: Any) -> Model:
    blueprint = Blueprint.open(*address)
    if blueprint.fingerprint != fingerprint:
        raise ModelError(
            f"{address.model} is not the model that was pickled; its files must be the same here, "
            "and an architecture of your own must be loaded with builder="
        )
    return Model(blueprint, *options)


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
