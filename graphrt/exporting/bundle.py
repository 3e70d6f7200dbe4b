"""From a model to an export's files."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrt.errors import InputError, ModelError
from graphrt.exporting import tables
from graphrt.exporting.calls import MOST_ROWS
from graphrt.exporting.command import command_module
from graphrt.exporting.contents import Contents
from graphrt.exporting.library import library_module
from graphrt.exporting.linker import Linker
from graphrt.exporting.texts import Encoder
from graphrt.exporting.weights import write_weights
from graphrt.files import updating
from graphrt.graph.signature import Signature
from graphrt.passes.precision import resolve_precision
from graphrt.runtime.loader import LOADING, Loader
from graphrt.simd.targets import HOST_ARCH, choose_target, named_target
from graphrt.tasks.model import Model
from graphrt.tasks.readouts import Readout

_LONGEST = 2**20  # Each length is checked here, and each call makes room for the longest.


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    task: str
    target: str
    precision: str
    takes_text: bool


class Exporter:
    """Making one checks what can be checked before a model is loaded."""

    def __init__(self, target: str | None, name: str) -> None:
        if sys.platform != "linux":
            raise InputError("exporting works on Linux only")
        if not isinstance(name, str) or not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]{0,63}", name):
            raise InputError(f"the name must be a C identifier, such as my_model, not {name!r}")
        self.name, self.target = name, choose_target() if target is None else named_target(target)
        if self.target.arch not in (HOST_ARCH, "aarch64"):  # llvmlite could not assemble CPUID.
            raise InputError(f"exporting for {self.target.name} needs an x86 machine")
        self._linker = Linker(self.target)

    def export(
        self, model: Model, folder: Path, task: str | None, options: Mapping[str, Any]
    ) -> Exported:
        if task is None and model.task in ("tag", "answer"):
            raise InputError(
                f"an export cannot {model.task}, which is what {model.blueprint.name} is for; "
                "for its embeddings, give --task embed"
            )
        task = task or ("classify" if model.task == "classify" else "embed")
        readout = _readout(model, task, options)
        precision = resolve_precision(model.asked_precision, self.target)
        loader = Loader(precision, self.target, model.threads, model.samples())
        model.blueprint.verify()
        image, arrays = loader.image(readout.graph, model.blueprint.name)
        signature = image.checked(Signature.of(readout.graph), arrays)
        min_length = _min_length(signature, model.max_length)
        image.contract.check_lengths({"n": model.max_length}, MOST_ROWS)
        encoder, obstacle = _encoder(model, readout.prefix)
        with updating(folder) as draft, LOADING:
            contents = Contents(
                name=self.name,
                task=task,
                precision=precision,
                target=self.target,
                image=image,
                weights=write_weights(draft / f"{self.name}.weights", arrays),
                fixed_inputs=readout.options,
                computed_width=readout.row,
                width=readout.width,
                labels=model.labels if task == "classify" else [],
                min_length=min_length,
                max_length=model.max_length,
                vocabulary=model.tasks.tokenizer.vocabulary_size,
                encoder=encoder,
                obstacle=obstacle,
            )
            model.blueprint.verify()
            (draft / f"{self.name}.h").write_text(contents.header, encoding="utf-8")
            modules = library_module(contents), command_module(contents)
            self._linker.link(draft, self.name, image.code, *(x.object_code() for x in modules))
            files = sorted(folder / path.name for path in draft.iterdir())
        return Exported(files, task, self.target.name, precision, encoder is not None)


def _readout(model: Model, task: str, options: Mapping[str, Any]) -> Readout:
    readouts = model.tasks.readouts
    if task == "embed":
        return readouts.embed(**options)
    if task not in ("classify", "rerank"):
        raise InputError(f"the task must be embed, classify or rerank, not {task!r}")
    if chosen := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{chosen[0]} is for embedding, and this export's task is {task}")
    return readouts.classify() if task == "classify" else readouts.score()


def _encoder(model: Model, prefix: str) -> tuple[Encoder | None, str | None]:
    pipeline, spans = model.blueprint.pipeline, model.tasks.tokenizer.spans
    if obstacle := tables.obstacle(pipeline):
        return None, obstacle
    derived, templates = tables.derive(pipeline), (spans.single, spans.pair)
    return Encoder(derived, templates, prefix, model.max_length, pipeline.cuts_left), None


def _min_length(signature: Signature, max_length: int) -> int:
    """The graph can run on every length from this to the longest."""
    if max_length > _LONGEST:
        raise InputError(f"an export takes up to {_LONGEST:,} tokens; give a lower max_length")
    if problem := signature.unmet({"n": max_length}):
        raise ModelError(f"{problem}; give a lower max_length")
    return 1 + next((n for n in range(max_length, 0, -1) if signature.unmet({"n": n})), 0)
