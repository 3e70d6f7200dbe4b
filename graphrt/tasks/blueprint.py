"""All of a model that does not depend on the machine: built from a checkpoint, or read whole."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import GraphError, InputError, ModelError
from graphrt.formats import ggml, gguf_models, grt
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.hub import locate
from graphrt.formats.kinds import kind_of
from graphrt.formats.mapped import MappedFile
from graphrt.formats.sentence import Normalize
from graphrt.formats.settings import reading
from graphrt.formats.tokenizer_files import Pipeline
from graphrt.graph import saved
from graphrt.graph.graph import Graph
from graphrt.graph.origin import blaming
from graphrt.graph.sources import Stored
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Architecture, Tokens, find_architecture, run_builder_file
from graphrt.ops.encoded import leaves
from graphrt.runtime.loader import LOADING
from graphrt.tasks import embedding, ranking
from graphrt.tasks.heads import add_heads, check_rows
from graphrt.tasks.interface import check_interface
from graphrt.tasks.texts import check_count
from graphrt.tasks.usage import Usage

_SINGLE_FILES = {"gguf": gguf_models.read, "ggml": ggml.read}


class Address(NamedTuple):
    """The arguments with which any process, in any folder, opens the same model."""

    model: str
    revision: str | None
    builder: str | None
    lowercase: bool | None


@dataclass(frozen=True, eq=False)
class Blueprint:
    name: str  # As the user gave it.
    address: Address
    path: Path
    format: str
    graph: Graph
    usage: Usage
    pipeline: Pipeline
    files: list[MappedFile]
    unused: list[str]  # The checkpoint's tensors that the graph does not read.

    @staticmethod
    def open(
        model: str | os.PathLike[str],
        revision: str | None = None,
        builder: str | os.PathLike[str] | None = None,
        lowercase: bool | None = None,
    ) -> Blueprint:
        with LOADING:
            own = None if builder is None else run_builder_file(builder)
        path = locate(model, revision)
        name, kind = os.fspath(model), kind_of(path)
        if lowercase is not None and (kind not in _SINGLE_FILES or type(lowercase) is not bool):
            raise InputError("lowercase is True or False, and only for a GGUF or ggml file")
        # A hub model's folder is named after its commit.
        source, commit = (
            (str(path), None) if Path(name).expanduser().exists() else (name, path.name)
        )
        address = Address(
            source, commit, str(Path(builder).absolute()) if builder else None, lowercase
        )
        if kind == "grt":
            return _restored(name, address, path)
        checkpoint = (
            Checkpoint.read(path) if kind == "folder" else _SINGLE_FILES[kind](path, lowercase)
        )
        with LOADING:  # Another thread's builder file may be in the registry just now.
            architecture = find_architecture(Config(checkpoint.settings), own)
        try:
            graph, usage = _built(checkpoint, architecture)
        except (GraphError, ModelError) as error:
            if kind == "folder" or str(path) in str(error):
                raise
            raise ModelError(
                f"{path} is damaged, or not the model that it claims: {error}"
            ) from None
        used = {node.op.label for node in graph.nodes() if isinstance(node.op, Stored)}
        unused = sorted(set(checkpoint.tensors) - used)
        return Blueprint(
            name, address, path, kind, graph, usage, checkpoint.pipeline(), checkpoint.files, unused
        )

    def header(self, numbers: Mapping[Tensor, int]) -> dict[str, Any]:
        """For a .grt file that holds the weights under these numbers."""
        return {
            "graph": saved.document(self.graph, numbers),
            "tokenizer": self.pipeline.record(),
            "usage": vars(self.usage),
        }

    @property
    def size(self) -> int:
        """The bytes of the files that hold its weights."""
        return sum(len(file.data) for file in self.files)

    @cached_property
    def fingerprint(self) -> str:
        """Of the graph and a few numbers from each tensor: the same wherever its files are."""
        self.verify()
        digest = hashlib.sha256(repr((str(self.graph), self.usage)).encode())
        for stored, _ in leaves(self.graph).values():
            middle = stored.array.size // 2
            digest.update(stored.array.reshape(-1)[middle : middle + 64].tobytes())
        return digest.hexdigest()

    def verify(self) -> None:
        """Raise if any mapped file was changed since it was opened. Cheap enough for every run."""
        for file in self.files:
            file.verify()

    def release(self) -> None:
        for file in self.files:
            file.release()


def _built(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Graph, Usage]:
    cfg, w, sentence = Config(checkpoint.settings), Weights(checkpoint.tensors), checkpoint.sentence
    graph = Graph()
    text = Tokens(graph.input("ids", ["n"], "i32"), graph.input("segments", ["n"], "i32"))
    with blaming("the builder"):
        graph.output("hidden", check_rows(architecture(cfg, w, text), "a builder", "n"))
    graph.entry("encode", ["hidden"])
    if text.max_length is not None:
        text.max_length = check_count(text.max_length, "the builder's text.max_length")
    # A last Normalize is left to each call, which may say otherwise.
    normalize = sentence.modules[-1:] == (Normalize(),)
    modules = sentence.modules[: len(sentence.modules) - normalize]
    embedding.add_entry(graph, sentence.pooling, modules, normalize)
    labels, logits, absent = add_heads(graph, architecture, cfg, w)
    if "classify" in logits:
        absent |= ranking.add_entry(graph, logits["classify"], cfg, sentence.activation)
    return graph, Usage(
        architecture=cfg.get("model_type", ""),
        positions=text.max_length,
        max_length=checkpoint.max_length,
        labels=labels,
        absent=absent,
        pooling=sentence.pooling,
        normalize=normalize,
        include_prompt=sentence.include_prompt,
        prompts=sentence.prompts,
        default_prompt_name=sentence.default_prompt_name,
        truncate_dim=sentence.truncate_dim,
    )


def _restored(name: str, address: Address, path: Path) -> Blueprint:
    file, header, tensors = grt.read(path)
    with reading(path):
        try:
            graph = saved.rebuild(header.need("graph", dict), tensors)
        except GraphError as error:
            raise ModelError(f"cannot load the graph in {path}: {error}") from None
        usage = Usage.of(header.section("usage"))
        check_interface(graph, usage)
        pipeline = Pipeline.of(header.section("tokenizer"))
    return Blueprint(name, address, path, "grt", graph, usage, pipeline, [file], [])
