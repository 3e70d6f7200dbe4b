"""A loaded model: its graph, and a program for each task, compiled on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from types import EllipsisType
from typing import Any, Literal, overload

import numpy as np

from graphrt.errors import ContextWarning, Error, InputError, ModelError, warn
from graphrt.formats.settings import reading
from graphrt.formats.tokenizer import Encoded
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
from graphrt.tasks.generation.completion import Completion, finished
from graphrt.tasks.generation.generator import Generator, Prompt
from graphrt.tasks.ranking import Ranked, best_first
from graphrt.tasks.runner import Inputs, Runner, about, inputs_of
from graphrt.tasks.samples import SAMPLE_TEXTS
from graphrt.tasks.tagging import Entity
from graphrt.tasks.texts import (
    Item,
    Texts,
    check_count,
    check_flag,
    check_items,
    check_pairs,
    check_text,
    listed,
)

Names = str | Iterable[str]
Named = dict[str, Array]
Messages = str | Sequence[Mapping[str, Any]]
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
    lock: bool = False,
) -> Model:
    """Open a model by its hub name, its folder or its file (.grt, GGUF or ggml).

    `builder` is a Python file that defines it. `lowercase` is for files that do not record it.
    `lock` pins the weights in RAM.
    """
    resolve_precision(precision, choose_target())  # Bad options are refused before a download.
    resolve_threads(threads)
    check_flag(lock, "lock")
    return Model(
        Blueprint.open(model, revision, builder, lowercase), precision, threads, max_length, lock
    )


class FixedAttributeError(InputError, AttributeError):
    """Something was assigned to a model that would have had no effect on it."""


class Model:
    """Safe to share between threads. One text in gives one result; an iterable gives many."""

    runner: Runner
    _is_loaded = False

    def __init__(
        self,
        blueprint: Blueprint,
        precision: str,
        threads: int | None,
        max_length: int | None,
        lock: bool = False,
    ) -> None:
        self.blueprint, self.graph, self.labels = blueprint, blueprint.graph, blueprint.usage.labels
        self._asked_threads, self.threads = threads, resolve_threads(threads)
        self.target = choose_target()
        self.asked_precision = precision
        self.precision = precision = resolve_precision(precision, self.target)
        # What the checkpoint is most likely wanted for.
        self.task = next(
            task
            for task in ("classify", "tag", "answer", "embed", "generate")
            if task in self.graph.entries
        )
        self.loader = Loader(precision, self.target, self.threads, [], lock)
        self.tasks = Catalogue(blueprint, 0, self.loader)
        with reading(f"the tokenizer of {blueprint.path}"):
            self.max_length = max_length
            self.mask_token = self.tasks.tokenizer.mask_token if blueprint.text else None
            self.loader.samples = self.samples() if precision != "f32" else []
        self._is_loaded = True

    @property
    def max_length(self) -> int:
        """Texts are cut to this many tokens. It may be set; None is the checkpoint's own limit."""
        return self.tasks.max_length

    @max_length.setter
    def max_length(self, asked: int | None) -> None:
        name, usage = self.blueprint.name, self.blueprint.usage
        length = choose_length(name, usage.max_length, usage.positions, asked)
        tasks = replace(self.tasks, max_length=length)  # It keeps the compiled programs.
        if self.blueprint.text:
            _ = tasks.tokenizer  # It may refuse the length, and then nothing has changed.
        self._generator = usage.generation and Generator(tasks, usage.generation)
        vars(self).update(tasks=tasks, runner=Runner(self.blueprint, self.loader, length))

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_loaded and not name.startswith("_") and not hasattr(type(self), name):
            raise FixedAttributeError(
                f"setting {name} on a model would change nothing; max_length can be set, "
                "and the other options are given to rt.load"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<graphrt.Model {self.blueprint.name!r}, {self.precision} on {self.target.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A few hundred bytes that say how to load it again."""
        options = (self.precision, self._asked_threads, self.max_length, self.loader.locks)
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
        given = [pairs] if isinstance(pairs, str) else listed(pairs, "a list of (query, document)")
        items = check_items(
            tuple(x) if isinstance(x, list) else x for x in given
        )  # As CrossEncoder.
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

    @property
    def generator(self) -> Generator:
        if not self._generator:
            raise ModelError(f"{self.blueprint.name} is an encoder; generating needs a decoder")
        return self._generator

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | EllipsisType | None = ...,
        temperature: float | None = None,
        top_p: float | None = None,
        stop: str | Iterable[str] = (),
        seed: int | None = None,
        sinks: bool = False,
        generation_config: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The text that follows a prompt, in pieces as it comes. None means the model's choice."""
        options = (max_tokens, temperature, top_p, stop, seed, sinks, generation_config)
        return _pieces(self.generator.complete(prompt, *options), self.max_length)

    @overload
    def generate(self, prompt: Prompt, *options: Any, **named: Any) -> str: ...
    @overload
    def generate(self, prompt: Iterable[Prompt], *options: Any, **named: Any) -> list[str]: ...
    def generate(
        self,
        prompt: Any,
        max_tokens: int | EllipsisType | None = ...,
        temperature: float | None = None,
        top_p: float | None = None,
        stop: str | Iterable[str] = (),
        seed: int | None = None,
        sinks: bool = False,
        generation_config: Mapping[str, Any] | None = None,
    ) -> Any:
        """The text that follows a prompt, or each of many. None means the model's choice."""
        if np.iterable(prompt) and not isinstance(prompt, str):
            prompt = listed(prompt, "a prompt or an iterable of prompts")
        stop = list(stop) if isinstance(stop, Iterator) else stop
        options = (max_tokens, temperature, top_p, stop, seed, sinks, generation_config)
        if not isinstance(prompt, list) or any(isinstance(x, Real) for x in prompt):
            return "".join(self.stream(prompt, *options))
        self.generator.complete([0], *options)  # A bad option is no item's fault.
        begun = [about(n, self.generator.complete, x, *options) for n, x in enumerate(prompt)]
        done = list(finished(begun))
        _report_context(done, self.max_length)
        return [each.text for each in done]

    @overload
    def chat(
        self, messages: Messages, *options: Any, stream: Literal[True], **named: Any
    ) -> Iterator[str]: ...
    @overload
    def chat(self, messages: Messages, *options: Any, **named: Any) -> str: ...
    def chat(self, messages: Messages, *options: Any, stream: bool = False, **named: Any) -> Any:
        """The reply to messages with a "role" and "content". It takes the options of `stream`."""
        pieces = _pieces(
            self.generator.complete(messages, *options, **named, chat=True), self.max_length
        )
        return pieces if check_flag(stream, "stream") else "".join(pieces)

    def logits(self, ids: Prompt, source: Prompt | None = None) -> Array:
        """A decoder's float32 [tokens, vocabulary]. `source` is what its encoder reads, if any."""
        return self.generator.logits(ids, source)

    def perplexity(self, text: Prompt, source: Prompt | None = None, sinks: bool = False) -> float:
        """Of every token but the first. A text longer than the context is scored in windows."""
        count, runs = self.generator.surprises(text, source, sinks)
        return float(np.exp(sum(run.sum(dtype=np.float64) for run in runs) / count))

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
        return [self._with_masks(each, self.tasks.tokenizer.mask_places(each)) for each in encoded]

    def samples(self, texts: Iterable[str] = SAMPLE_TEXTS) -> list[Inputs]:
        """What `graph` takes for a few hundred tokens of built-in text."""
        if self.blueprint.text:
            encoded = list(map(self.tasks.tokenizer.encode, texts))
        else:
            encoded = [Encoded(self.generator.made_up_ids(text), [], False) for text in texts]
        return [self._with_masks(each, range(0, len(each.ids), 3)) for each in encoded if each.ids]

    def _with_masks(self, encoded: Encoded, places: Iterable[int]) -> Inputs:
        if self._generator:
            return self._generator.inputs(encoded.ids)
        masks = {"masks": list(places)} if "masks" in self.graph.inputs else {}
        return {**inputs_of(encoded), **masks}

    def _encoded(self, texts: Texts) -> list[Encoded]:
        items = enumerate(check_items(texts))
        encoded = [about(index, self.tasks.tokenizer.encode, item) for index, item in items]
        self.runner.report_cuts(sum(each.cut for each in encoded), len(encoded))
        return encoded


def _reloaded(*recipe: Any) -> Model:
    """An error while unpickling would hang a pool of workers, so it is kept for the first use."""
    try:
        try:
            _opened(*recipe).blueprint.verify()
        except ModelError:
            _opened.cache_clear()
        model = object.__new__(Model)  # Its own, as its max_length may be set.
        vars(model).update(vars(_opened(*recipe)))
        return model
    except Error as error:
        return _Unloadable(error)


@lru_cache(maxsize=4)  # A worker is sent the model again with each of its jobs.
def _opened(address: Address, fingerprint: str, *options: Any) -> Model:
    blueprint = Blueprint.open(*address)
    if blueprint.fingerprint != fingerprint:
        raise ModelError(
            f"{address.model} is not the model that was pickled; its files must be the same here, "
            "and an architecture of your own must be loaded with builder="
        )
    return Model(blueprint, *options)


class _Unloadable(Model):
    def __init__(self, error: Error) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def _pieces(completion: Completion, context: int) -> Iterator[str]:
    yield from filter(None, completion.pieces)
    _report_context([completion], context)


def _report_context(completions: Iterable[Completion], context: int) -> None:
    if any(each.reason == "context" for each in completions):
        message = f"stopped as the context, {context:,} tokens, is full; sinks would let it go on"
        warn(ContextWarning(message))


def _like(texts: object, results: list[Any]) -> Any:
    return results[0] if isinstance(texts, str) else results


def choose_length(name: str, declared: int | None, positions: int | None, asked: int | None) -> int:
    if asked is None:
        if limits := [limit for limit in (declared, positions) if limit]:
            return min(limits)
        raise ModelError(f"{name} declares no limit on length; give max_length")
    if not isinstance(asked, int | np.integer):
        raise InputError(f"max_length must be a whole number, not {asked!r}")
    if positions is not None and asked > positions:
        raise InputError(f"max_length is {asked}, but {name} has {positions} positions")
    return int(asked)
