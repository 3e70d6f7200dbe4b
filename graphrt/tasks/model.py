"""A loaded model: its graph, and a program for each task, compiled on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

import numpy as np

from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import InputError, ModelError, sketch
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.tensors import MissingTensorError
from graphrt.formats.tokenizer import Encoded, Tokenizer, declared_length
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.graph.origin import blaming
from graphrt.graph.sizes import Dim, fixed, names_in
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Architecture, Tokens, find_architecture, run_builder_file
from graphrt.passes.precision import resolve_precision
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import LOADING, Loader
from graphrt.runtime.program import Program, resolve_threads
from graphrt.simd.targets import choose_target
from graphrt.tasks import classification, embedding
from graphrt.tasks.classification import Classification
from graphrt.tasks.embedding import Embedder, Recipe
from graphrt.tasks.runner import Runner
from graphrt.tasks.samples import SAMPLE_TEXTS
from graphrt.tasks.texts import Item, Texts, check_items

Names = str | Iterable[str]
Named = dict[str, Array]


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "auto",
    threads: int | None = None,
    max_length: int | None = None,
    revision: str | None = None,
    builder: str | os.PathLike[str] | None = None,
) -> Model:
    """Open a model by its hub name or its folder. `builder` is a Python file that defines it."""
    resolve_precision(precision, choose_target())  # Bad options are refused before a download.
    threads = resolve_threads(threads)
    with LOADING:
        own = {} if builder is None else run_builder_file(builder)
    checkpoint = Checkpoint.open(model, revision)
    with LOADING:  # Another thread's builder file may be in the registry just now.
        architecture = find_architecture(Config(checkpoint.settings), own)
    return Model(checkpoint, architecture, precision, threads, max_length)


class Model:
    """Safe to share between threads. One text in gives one result; an iterable gives many."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        precision: str,
        threads: int,
        max_length: int | None,
    ) -> None:
        self.checkpoint, self.threads, self.target = checkpoint, threads, choose_target()
        self.precision = resolve_precision(precision, self.target)
        cfg, w = Config(checkpoint.settings), Weights(checkpoint.tensors)

        self.graph = graph = Graph()
        text = Tokens(graph.input("ids", ["n"], "i32"), graph.input("segments", ["n"], "i32"))
        with blaming("the builder"):
            hidden = _checked(architecture(cfg, w, text), "a builder", "n")
        graph.output("hidden", hidden)
        graph.entry("encode", ["hidden"])
        self._embedder = Embedder(checkpoint.sentence.modules)
        self._recipe = Recipe.declared(checkpoint.sentence)
        graph.output("embedding", self._embedder.build(graph, hidden, self._recipe))
        graph.entry("embed", ["embedding"])
        self.labels: list[str] = []
        self._headless = "use a model fine-tuned for sequence classification"
        if classification.may_classify(cfg):
            try:
                with blaming("the head"):
                    logits = _checked(architecture.heads["classify"](cfg, w, hidden), "a head", 1)
            except MissingTensorError as error:  # The encoder is still good for other tasks.
                self._headless += f" (this one has no tensor {error.name})"
            else:
                graph.output("scores", classification.scores(cfg, logits)[0])
                graph.entry("classify", ["scores"])
                self.labels = classification.read_labels(cfg, fixed(logits.shape[-1]))

        self.max_length = _choose_length(checkpoint, text.max_length, max_length)
        self._tokenizer = Tokenizer(
            checkpoint.folder,
            cfg.get("model_type", ""),
            self.max_length,
            lower_case=checkpoint.sentence.lower_case,
        )
        samples = self.samples() if self.precision != "f32" else []
        self.loader = Loader(self.precision, self.target, threads, samples)
        self._runner = Runner(checkpoint, self._tokenizer, self.loader)
        self._programs: dict[Hashable, Executable] = {}

    def __repr__(self) -> str:
        return f"<graphrt.Model {self.checkpoint.name!r}, {self.precision} on {self.target.name}>"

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
        settings, items = self.checkpoint.sentence, check_items(texts)
        if prefix := embedding.choose_prompt(settings, prompt, prompt_name):
            items = [prefix + x if isinstance(x, str) else (prefix + x[0], x[1]) for x in items]
        # A checkpoint's own truncate_dim comes after its Normalize; a caller's cut comes before.
        asked = normalize is not None or dimensions is not None
        dimensions = settings.truncate_dim if dimensions is None else dimensions
        normalize = self._recipe.normalize if normalize is None else bool(normalize)
        recipe = Recipe(
            embedding.choose_pooling(settings, pooling),
            normalize,
            cuts=normalize and asked and dimensions is not None,
            skips=bool(prefix) and not settings.include_prompt,
        )
        program = self._program(recipe, lambda: self._embedding_graph(recipe))
        width = fixed(program.signature.outputs["embedding"].shape[-1])
        if dimensions is not None:
            own = dimensions is settings.truncate_dim
            width = embedding.check_dimensions(min(dimensions, width) if own else dimensions, width)
        options = {"dimensions": width} if recipe.cuts else {}
        if recipe.skips:
            options["skipped"] = self._tokenizer.prompt_length(prefix)

        vectors = np.empty((len(items), width), np.float32)

        def collect(chunk: range, lengths: list[int], rows: Array) -> None:
            vectors[chunk.start : chunk.stop] = rows[:, :width]

        self._runner.run(program, items, collect, options)
        return vectors[0] if isinstance(texts, str) else vectors

    @overload
    def classify(self, texts: str) -> Classification: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[Item]) -> list[Classification]: ...
    def classify(self, texts: Texts) -> Any:
        """The best label and its score, and every label's."""
        if not self.labels:
            raise ModelError(
                f"{self.checkpoint.name} has no head for classifying texts; {self._headless}"
            )
        items = check_items(texts)
        results: list[Any] = [None] * len(items)

        def collect(chunk: range, lengths: list[int], rows: Array) -> None:
            results[chunk.start : chunk.stop] = [Classification.of(self.labels, r) for r in rows]

        self._runner.run(self._entry("classify"), items, collect)
        return results[0] if isinstance(texts, str) else results

    @overload
    def hidden_states(self, texts: str) -> Array: ...  # type: ignore[overload-overlap]
    @overload
    def hidden_states(self, texts: Iterable[Item]) -> list[Array]: ...
    def hidden_states(self, texts: Texts) -> Any:
        """float32 [tokens, width] for each text, from the last layer."""
        items = check_items(texts)
        results: list[Any] = [None] * len(items)

        def collect(chunk: range, lengths: list[int], rows: Array) -> None:
            results[chunk.start : chunk.stop] = np.split(rows, np.cumsum(lengths)[:-1])

        self._runner.run(self._entry("encode"), items, collect)
        return results[0] if isinstance(texts, str) else results

    @overload
    def tokenize(self, texts: str) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def tokenize(self, texts: Iterable[Item]) -> list[list[int]]: ...
    def tokenize(self, texts: Texts) -> Any:
        """The ids that the model will see."""
        ids = [each.ids for each in self._runner.tokenize(check_items(texts))]
        return ids[0] if isinstance(texts, str) else ids

    @overload
    def intermediates(self, texts: str, names: Names) -> Named: ...  # type: ignore[overload-overlap]
    @overload
    def intermediates(self, texts: Iterable[Item], names: Names) -> list[Named]: ...
    def intermediates(self, texts: Texts, names: Names) -> Any:
        """Tensors from inside the model, by the names in `graph.names`. `*` matches anything."""
        graph = self.graph.tap(*([names] if isinstance(names, str) else names))
        # Not cached on disk, where each choice of names would hold another copy of the weights.
        executable = self._program(frozenset(graph.outputs), lambda: graph, cached=False)
        inputs = self.inputs(texts)
        self._runner.verify()
        results = Program(executable, self.threads).run_batch(inputs)
        results = [{name: result[name] for name in graph.outputs} for result in results]
        return results[0] if isinstance(texts, str) else results

    def inputs(self, texts: Texts) -> list[dict[str, list[int]]]:
        """What `graph` takes for each text."""
        return _as_inputs(self._runner.tokenize(check_items(texts)))

    def samples(self) -> list[dict[str, list[int]]]:
        """What `graph` takes for a few hundred tokens of built-in text."""
        return _as_inputs(each for each in map(self._tokenizer.encode, SAMPLE_TEXTS) if each.ids)

    def _embedding_graph(self, recipe: Recipe) -> Graph:
        graph = self.graph.with_outputs({})
        graph.output("embedding", self._embedder.build(graph, self.graph.outputs["hidden"], recipe))
        return graph

    def _entry(self, name: str) -> Executable:
        return self._program(name, lambda: self.graph.select(name))

    def _program(
        self, key: Hashable, graph: Callable[[], Graph], cached: bool = True
    ) -> Executable:
        if key not in self._programs:
            with LOADING:
                if key not in self._programs:
                    self.checkpoint.verify()
                    built = graph()
                    name = f"{self.checkpoint.name}: {', '.join(built.outputs)}"
                    self._programs[key] = self.loader.load(built, name if cached else None)
                    self.checkpoint.tensors.release()  # Packing may have read them all.
        return self._programs[key]


def _as_inputs(encoded: Iterable[Encoded]) -> list[dict[str, list[int]]]:
    return [{"ids": each.ids, "segments": each.segments} for each in encoded]


def _checked(result: Any, who: str, rows: Dim | str) -> Tensor:
    if (
        not isinstance(result, Tensor)
        or (result.dtype, result.shape[:-1]) != ("f32", (rows,))
        or names_in(result.shape[1])
    ):
        found = f"{result.type}, from {result.origin}" if isinstance(result, Tensor) else None
        raise ModelError(f"{who} must return f32[{rows}, width], not {found or sketch(result)}")
    return result


def _choose_length(checkpoint: Checkpoint, positions: int | None, asked: int | None) -> int:
    if asked is None:
        declared = checkpoint.sentence.max_length or declared_length(checkpoint.folder)
        if limits := [limit for limit in (declared, positions) if limit is not None]:
            return min(limits)
        raise ModelError(f"{checkpoint.name} declares no limit on length; give max_length")
    if not isinstance(asked, int | np.integer):
        raise InputError(f"max_length must be a whole number, not {asked!r}")
    if positions is not None and asked > positions:
        raise InputError(f"max_length is {asked}, but {checkpoint.name} has {positions} positions")
    return int(asked)
