"""All of a model that does not depend on the machine: built from a checkpoint, or read whole."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.blocks.checkpoint import Config
from graphrt.errors import GraphError, InputError, ModelError
from graphrt.formats import ggml, gguf_models, grt
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.hub import locate
from graphrt.formats.kinds import kind_of
from graphrt.formats.mapped import MappedFile
from graphrt.formats.settings import reading
from graphrt.formats.tokenizer_files import Pipeline
from graphrt.graph import saved
from graphrt.graph.graph import Graph
from graphrt.graph.op import is_foreign
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import find_architecture, run_builder_file
from graphrt.ops.stored import leaves
from graphrt.runtime.loader import LOADING
from graphrt.tasks.building import build, stored_labels
from graphrt.tasks.interface import check_interface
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
    text: Pipeline | None  # A decoder may have no tokenizer.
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
        is_local = Path(name).expanduser().exists()
        source, commit = (str(path), None) if is_local else (name, path.name)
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
            graph, usage = build(checkpoint, architecture)
        except (GraphError, ModelError) as error:
            if kind == "folder" or str(path) in str(error):
                raise
            raise ModelError(
                f"{path} is damaged, or not the model that it claims: {error}"
            ) from None
        unused = sorted(set(checkpoint.tensors).difference(stored_labels(graph)))
        return Blueprint(
            name,
            address,
            path,
            kind,
            graph,
            usage,
            _tokenizer(checkpoint, usage),
            checkpoint.files,
            unused,
        )

    def header(self, numbers: Mapping[Tensor, int]) -> dict[str, Any]:
        """For a .grt file that holds the weights under these numbers."""
        return {
            "graph": saved.document(self.graph, numbers),
            "tokenizer": self.text and self.text.record(),
            "usage": asdict(self.usage),
        }

    @property
    def pipeline(self) -> Pipeline:
        if self.text is None:
            why = self.usage.absent.get("text", "it was saved without one")
            raise ModelError(f"{self.name} has no tokenizer, so it takes only token ids: {why}")
        return self.text

    @property
    def size(self) -> int:
        """The bytes of the files that hold its weights."""
        return sum(len(file.data) for file in self.files)

    @cached_property
    def fingerprint(self) -> str:
        """Of the graph and a few numbers from each tensor: the same wherever its files are."""
        self.verify()
        digest = hashlib.sha256(
            repr((str(self.graph), self.usage, self.text and self.text.record())).encode()
        )
        for stored, _ in leaves(self.graph).values():
            middle = stored.array.size // 2
            digest.update(stored.array.reshape(-1)[middle : middle + 64].tobytes())
        return digest.hexdigest()

    def verify(self) -> None:
        """Raise if any mapped file was changed since it was opened. Cheap enough for every run."""
        for file in self.files:
            file.verify()

    def not_finite(self, where: str = "") -> ModelError:
        return ModelError(
            f"{self.name} gave NaN or infinity{where}; "
            "its weights or its builder are at fault, and `graphrt check` shows where"
        )

    def release(self) -> None:
        for file in self.files:
            file.release()


def _tokenizer(checkpoint: Checkpoint, usage: Usage) -> Pipeline | None:
    try:
        return checkpoint.pipeline()
    except ModelError as error:
        if not usage.generation:
            raise
        # A decoder still gives logits for ids. A .grt file will keep this, so no folder is named.
        folder = f"{checkpoint.settings.path.parent.parent}{os.sep}"
        usage.absent["text"] = str(error).replace(folder, "")
        return None


def _restored(name: str, address: Address, path: Path) -> Blueprint:
    file, header, tensors = grt.read(path)
    with reading(path):
        try:
            graph = saved.rebuild(header.need("graph", dict), tensors)
        except GraphError as error:
            raise ModelError(f"cannot load the graph in {path}: {error}") from None
        usage = Usage.of(header.section("usage"))
        check_interface(graph, usage)
        builder = address.builder and Path(address.builder).name
        has_own_ops = any(is_foreign(type(node.op)) for node in graph.nodes())
        if builder not in (None, usage.builder) and not has_own_ops:
            raise InputError(
                f"{name} holds its whole graph, so {builder} would have no effect; "
                "leave the builder out, or give the checkpoint that the file was made from"
            )
        record = header.section("tokenizer")
        has_text = record.values or not usage.generation
        pipeline = Pipeline.of(record, "answer" in graph.entries) if has_text else None
    return Blueprint(name, address, path, "grt", graph, usage, pipeline, [file], [])
