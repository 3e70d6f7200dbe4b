"""The folder of a run: the model as transformers lays it out, the log, and the checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors.numpy import save

from graphrt.drawing.curves import curves
from graphrt.errors import InputError, ModelError
from graphrt.files import is_draft, remove_abandoned_drafts, writing
from graphrt.formats.settings import Settings, reading
from graphrt.graph.op import Array
from graphrt.models.builder import BUILDER_KEY
from graphrt.train.optimiser import AdamW

_RECORD, _CHECKPOINT, _VERSION = "training.json", "checkpoint.npz", 1
_MODEL, _CONFIG = "model.safetensors", "config.json"
Log = list[dict[str, float]]


def saved_run(output: Any) -> Path | None:
    """The output's folder, if a run has saved weights there."""
    if not isinstance(output, str | os.PathLike):
        return None
    path = Path(output).expanduser()
    has_weights = any((path / name).exists() for name in (_CHECKPOINT, _MODEL))
    return path if has_weights and (path / _RECORD).exists() else None


def as_json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


class Folder:
    """Each file appears whole or not at all, and a run resumes from the checkpoint alone."""

    def __init__(self, path: Any, identity: dict[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"the output must be a folder's path, not {path!r:.80}")
        self.path, self._identity = Path(path).expanduser(), json.loads(json.dumps(identity))
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is not a folder")
        record = Settings.read(self.path / _RECORD, optional=True).values
        if not record and not all(map(is_draft, self.path.glob("*"))):
            raise InputError(f"{self.path} already holds other files; choose a new folder")
        if record.get("version", _VERSION) != _VERSION:
            raise ModelError(f"{self.path} was written by a later graphrt; upgrade it")
        if not saved_run(self.path):
            record = {}  # Nothing was saved, so nothing can be lost.
        if changed := [key for key, x in self._identity.items() if record.get(key, x) != x]:
            raise InputError(
                f"{self.path} holds a run that differs in its {changed[0]}; "
                "to resume it, repeat its command, or else choose a new folder"
            )
        self.results: dict[str, Any] | None = record.get("results")  # If it has finished.

    def begin(self, files: Mapping[str, bytes]) -> None:
        if builder := self._identity.get("builder"):  # Without it, this would run as its family.
            config = json.loads(files[_CONFIG]) | {BUILDER_KEY: builder}
            files = {**files, _CONFIG: as_json(config)}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        remove_abandoned_drafts(self.path)
        self._record(None)
        for name, data in files.items():
            self._write(name, data)

    def restore(self, optimiser: AdamW) -> Log:
        if not (path := self.path / _CHECKPOINT).exists():
            return []
        with reading(path), np.load(path) as stored:
            for kind, tensors in optimiser.state.items():
                for name, array in tensors.items():
                    array[...] = stored[f"{kind}/{name}"].reshape(array.shape)
            log: Log = json.loads(stored["log"].tobytes())
        optimiser.steps = len(log)
        return log

    def save(self, model: dict[str, Array], log: Log, optimiser: AdamW | None) -> None:
        """With an optimiser, also a checkpoint."""
        if optimiser:
            arrays: Any = {
                f"{kind}/{name}": x
                for kind, each in optimiser.state.items()
                for name, x in each.items()
            }
            with self._writing(_CHECKPOINT) as file:
                np.savez(file, log=np.frombuffer(json.dumps(log).encode(), np.uint8), **arrays)
        self._write(_MODEL, save(model, {"format": "pt"}))
        self._write("log.jsonl", "".join(f"{json.dumps(x)}\n" for x in log).encode())
        lines = {
            name: [(x["step"], x[name]) for x in log if name in x]
            for name in log[-1]
            if name.endswith("loss")
        }
        self._write("loss.svg", curves(lines, "step", "loss").encode())

    def finish(self, results: dict[str, Any]) -> None:
        self._record(results)
        (self.path / _CHECKPOINT).unlink(missing_ok=True)

    def _record(self, results: dict[str, Any] | None) -> None:
        text = json.dumps({"version": _VERSION, **self._identity, "results": results}, indent=1)
        self._write(_RECORD, f"{text}\n".encode())

    def _write(self, name: str, data: bytes) -> None:
        with self._writing(name) as file:
            file.write(data)

    @contextmanager
    def _writing(self, name: str) -> Iterator[BinaryIO]:
        with writing(self.path / name) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # So that a power cut cannot leave an empty one.
