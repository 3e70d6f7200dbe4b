"""The tensors of a checkpoint by name, and the files of a transformers folder that hold them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from safetensors import safe_open

from graphrt.errors import ModelError
from graphrt.formats.mapped import MappedFile, Place, Stored
from graphrt.formats.pickled import read_places
from graphrt.formats.settings import Settings, reading
from graphrt.graph.encodings import BYTE_FLOATS, ENCODINGS, FLOATS, TILE
from graphrt.ops.numbers import Widen

WEIGHT_FILES = (  # The first that a folder has is used.
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LEGACY_NAMES = {"gamma": "weight", "beta": "bias"}
Places = dict[str, tuple[MappedFile, Place]]


class MissingTensorError(ModelError, KeyError):
    """Also a KeyError, which `Mapping.get` relies on."""

    name = ""
    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class Tensors(Mapping[str, Stored]):
    def __init__(self, path: Path, places: Places, tile: tuple[int, ...] = TILE) -> None:
        self._tile = tile  # Of 8-bit floats.
        self.path, self._places = path, {_modern(name): each for name, each in places.items()}
        self.files = list(dict.fromkeys(file for file, _ in places.values()))
        if twice := [name for name in places if name != _modern(name) and _modern(name) in places]:
            raise ModelError(f"the weights in {path} have both {twice[0]} and {_modern(twice[0])}")

    @classmethod
    def read(
        cls, folder: Path, files: Sequence[str] = WEIGHT_FILES, tile: tuple[int, ...] = TILE
    ) -> Self:
        """Those in the first of these files that a folder has, or in the shards that it lists."""
        places: Places = {}
        for path in _weight_files(folder, files):
            file = MappedFile(path)
            with reading(path), path.open("rb") as stream:
                for name, place in _read_places(stream, path).items():
                    file.require(place.stop)
                    if name in places:
                        raise ValueError(f"{places[name][0].path.name} has {name} too")
                    places[name] = file, place
        return cls(folder, places, tile)

    def __getitem__(self, name: str) -> Stored:
        if name not in self:
            raise self.missing(name)
        file, place = self._places[name]
        if (kind := place.dtype.replace("_", "")) in BYTE_FLOATS and f"{name}_scale_inv" in self:
            codes, scales = file.view(name, place._replace(dtype="u8")), self[f"{name}_scale_inv"]
            factors = Widen().reference(scales.array) if scales.dtype != "f32" else scales.array
            identity = f"{codes.identity} {scales.identity}"
            return Stored(codes.array, kind, identity, np.asarray(factors, np.float32), self._tile)
        if place.dtype not in FLOATS and place.dtype not in ENCODINGS:
            raise ModelError(
                f"{name} in {file.path} is {place.dtype}; save the model as f32, f16 or bf16"
            )
        return file.view(name, place)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._places[name][1].shape

    def missing(self, name: str) -> MissingTensorError:
        return MissingTensorError(
            f"the weights in {self.path} have no tensor {name}; "
            "check that they belong with the config.json beside them"
        )

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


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


def _weight_files(folder: Path, files: Sequence[str]) -> list[Path]:
    for name in files:
        if (path := folder / name).exists():
            return _shards(Settings.read(path)) if path.suffix == ".json" else [path]
    pickled = "".join(f", and so is {name}" for name in files if name.endswith(".bin"))
    raise ModelError(f"{folder / files[0]} is missing{pickled}")


def _shards(index: Settings) -> list[Path]:
    shards = index.get("weight_map", dict, {}).values()
    if not shards or not all(isinstance(name, str) and Path(name).name == name for name in shards):
        raise index.refusal("weight_map", "a map from tensor names to files in the same folder")
    return [index.path.with_name(name) for name in sorted(set(shards))]


def _modern(name: str) -> str:
    return re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _LEGACY_NAMES[old[0]], name)
