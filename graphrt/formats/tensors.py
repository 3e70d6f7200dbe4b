"""The tensors of a checkpoint, as read-only views on memory maps."""

import json
import mmap
import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import safe_open

from graphrt.errors import ModelError
from graphrt.formats.pickled import Place, read_places
from graphrt.formats.settings import Settings, reading

WEIGHT_FILES = (  # The first that a folder has is used.
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_NUMPY_TYPES = {"f32": "<f4", "f16": "<f2", "bf16": "<u2"}
_LEGACY_NAMES = {"gamma": "weight", "beta": "bias"}
_WORTH_RELEASING = 128 << 20


class Stored(NamedTuple):
    """A tensor as it lies in its file, which need not be at an aligned address."""

    array: np.ndarray
    dtype: str  # "f32", "f16" or "bf16". NumPy has no bf16, so that array is uint16.
    identity: str  # Changes whenever the numbers may have.


class MissingTensorError(ModelError, KeyError):
    """Also a KeyError, which `Mapping.get` relies on."""

    name = ""
    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class Tensors(Mapping[str, Stored]):
    """The tensors in a folder's model.safetensors or pytorch_model.bin, or in its shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = [_MappedFile(path) for path in _weight_files(folder)]
        self._places = {
            _modern(name): (file, name) for file in self._files for name in file.entries
        }

    def __getitem__(self, name: str) -> Stored:
        if name not in self:
            raise MissingTensorError(
                f"the weights in {self.folder} have no tensor {name}; "
                "check that they belong with the config.json beside them"
            )
        file, stored_name = self._places[name]
        return file.view(stored_name)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def verify(self) -> None:
        """Raise if a file changed under its map: reading a truncated map kills the process."""
        for file in self._files:
            file.verify()

    def release(self) -> None:
        """Stop counting what has been read as this process's memory. It stays readable."""
        for file in self._files:
            file.release()


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), path.open("rb") as file:
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
            self._identity = _identity(self._descriptor)
            self._opened_as = self._state()
            self.entries = _read_places(file, path)
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if any(place.stop > len(self._map) for place in self.entries.values()):
                raise ValueError("it is cut short")

    def view(self, name: str) -> Stored:
        dtype, shape, start, stop, strides = place = self.entries[name]
        if dtype not in _NUMPY_TYPES:
            raise ModelError(
                f"{name} in {self.path} is {dtype}; save the model as f32, f16 or bf16"
            )
        with reading(f"{name} in {self.path}"):
            data = np.frombuffer(self._map, np.uint8, stop - start, start)
            array = np.ndarray(shape, _NUMPY_TYPES[dtype], data, strides=strides)
            if array.nbytes > len(data):
                raise ValueError("it is larger than its storage")
        return Stored(np.asarray(array, order="C"), dtype, f"{self._identity} {place}")

    def verify(self) -> None:
        if self._state() != self._opened_as:
            raise ModelError(f"{self.path} was changed while in use; load the model again")

    def release(self) -> None:
        if len(self._map) > _WORTH_RELEASING and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def _state(self) -> tuple[int, int]:
        # Not the change time: deleting or renaming a file moves that, and harms no map.
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def _identity(descriptor: int) -> str:
    """Stands for a file's content, which would take too long to hash.

    Its change time cannot be set back, but it moves in ticks. So the tick of the last write is
    waited out before anything is read.
    """
    status = os.fstat(descriptor)
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if 0 < (rest := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(rest)
    return repr(
        [getattr(status, f"st_{x}") for x in ("dev", "ino", "size", "mtime_ns", "ctime_ns")]
    )


def _read_places(file: BinaryIO, path: Path) -> dict[str, Place]:
    if path.suffix != ".safetensors":
        return read_places(file, str(path))
    # safe_open checks the header against the file's size, but can only copy tensors out.
    with safe_open(path, "numpy"):
        stored: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, first = stored.pop("__metadata__", None) or {}, file.tell()
    places = {
        name: Place(x["dtype"].lower(), tuple(x["shape"]), *(first + n for n in x["data_offsets"]))
        for name, x in stored.items()
    }
    # A tied tensor is stored once, and the metadata maps its other names to that one.
    return {alias: places[name] for alias, name in metadata.items() if name in places} | places


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (path := folder / name).exists():
            return _shards(Settings.read(path)) if path.suffix == ".json" else [path]
    raise ModelError(f"{folder / WEIGHT_FILES[0]} is missing, and so is pytorch_model.bin")


def _shards(index: Settings) -> list[Path]:
    shards = index.get("weight_map", dict, {}).values()
    if not shards or not all(isinstance(name, str) and Path(name).name == name for name in shards):
        raise index.refusal("weight_map", "a map from tensor names to files in the same folder")
    return [index.path.with_name(name) for name in sorted(set(shards))]


def _modern(name: str) -> str:
    return re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _LEGACY_NAMES[old[0]], name)
