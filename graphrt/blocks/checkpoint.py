"""A checkpoint's settings and tensors, as builders and blocks see them."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from graphrt.errors import ModelError
from graphrt.formats.mapped import Stored
from graphrt.formats.settings import Settings
from graphrt.formats.tensors import MissingTensorError
from graphrt.graph.sizes import Dim, spell
from graphrt.graph.tensor import Tensor
from graphrt.ops.stored import weights

T = TypeVar("T")


class Config:
    """A checkpoint's config.json. `cfg.key` and `cfg["key"]` are settings that it must have."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ModelError(f"{self.settings.path} does not set {key}")
        return self.settings.values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __contains__(self, key: str) -> bool:
        return self.settings.values.get(key) is not None

    def get(self, key: str, default: T) -> T:
        """A setting, which must have the default's type, unless that is None."""
        value: Any = self.settings.values.get(key)
        if isinstance(default, float):
            return self.settings.real(key, default)  # type: ignore[return-value]
        return value if default is None else self.settings.get(key, type(default), default)

    def section(self, key: str) -> Config:
        """The settings inside a setting; none if it is absent."""
        return Config(self.settings.section(key))

    def require(self, key: str, supported: object) -> None:
        """Refuse a config that asks for something that the builder does not do."""
        if self.get(key, supported) != supported:
            raise self.settings.refusal(key, json.dumps(supported))

    def expect(self, key: str, size: Dim) -> None:
        """Refuse a config that states another size than the tensors have."""
        if key in self and self[key] != size:
            raise self.settings.refusal(key, f"{size}, as the weights have; check that they belong")


class Maker(Protocol):
    """Supplies the tensors that a checkpoint lacks, for training."""

    def has(self, name: str) -> bool:
        """Whether this is the whole name of a tensor."""

    def count(self, name: str) -> int:
        """How many numbered parts are below this name."""

    def make(self, name: str, shape: tuple[Dim | None, ...] | None) -> Tensor:
        """A shape has None where the builder leaves that to the checkpoint."""


class Weights:
    """A checkpoint's tensors by their own names: `w.encoder.layer[0].output.dense.weight`.

    A whole name gives its tensor, as f32, and the start of one gives the weights below it. A name
    is found with or without one leading prefix. Of two models in a file, `prefix` chooses one.
    """

    def __init__(
        self, tensors: Mapping[str, Stored], maker: Maker | None = None, prefix: str = ""
    ) -> None:
        self._tensors, self._maker, self._path = tensors, maker, ""
        self._made: dict[str, Tensor] = {}
        others = other_models(tensors, prefix)
        self._names: dict[str, str] = {}
        self._twins: dict[str, str] = {}  # Tensors that differ only in their prefix.
        for name in tensors:
            first, _, rest = name.partition(".")
            if first not in others and self._names.setdefault(rest, name) != name:
                self._twins[rest] = name
        self._names |= {name: name for name in tensors}
        self._sorted = sorted(self._names)

    def __getitem__(self, name: str | int | slice) -> Any:
        if isinstance(name, slice):
            return list(self)[name]
        if isinstance(name, int | np.integer):
            name = int(name + len(self) if name < 0 else name)
        elif not isinstance(name, str):  # It was taken for a tensor, and indexed.
            raise self._missing(self._path[:-1])
        whole = f"{self._path}{name}"
        is_tensor = whole in self._names or name in ("weight", "bias")
        if is_tensor or (self._maker and self._maker.has(whole)):
            return self.tensor(str(name))
        child = object.__new__(Weights)
        vars(child).update(vars(self), _path=f"{self._path}{name}.")
        return child

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor, or any below that name."""
        path = self._path + name
        place = bisect.bisect(self._sorted, f"{path}.")
        after = self._sorted[place : place + 1]
        return path in self._names or any(each.startswith(f"{path}.") for each in after)

    def __len__(self) -> int:
        stored = next(number for number in itertools.count() if str(number) not in self)
        return stored or (self._maker.count(self._path[:-1]) if self._maker else 0)

    def __iter__(self) -> Iterator[Any]:
        """The numbered parts, such as layers."""
        if not len(self):
            raise self._missing(f"{self._path}0")
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        return f"{self._path[:-1]!r}, which is no tensor{self._nearest(self._path)}"

    def tensor(self, name: str, shape: Sequence[Dim | None] | None = None) -> Tensor:
        """The named tensor, which must have this shape if one is given. None is any size."""
        stored_name = self._names.get(asked := self._path + name, asked)
        if asked in self._twins and asked != stored_name:
            raise ModelError(
                f"the checkpoint has both {stored_name} and {self._twins[asked]}; "
                "save the one model that you want"
            )
        if stored_name in self._made:
            tensor = self._made[stored_name]
        elif stored_name in self._tensors:
            tensor = self._made[stored_name] = weights(stored_name, *self._tensors[stored_name])
        elif self._maker:
            sizes = None if shape is None else tuple(shape)
            tensor = self._made[stored_name] = self._maker.make(stored_name, sizes)
        else:
            raise self._missing(stored_name)
        wanted = tuple(
            b if a is None else a for a, b in itertools.zip_longest(shape or (), tensor.shape)
        )
        if shape is not None and (tensor.shape != wanted or len(shape) != tensor.ndim):
            raise ModelError(
                f"tensor {stored_name} has shape {spell(tensor.shape)} where the model needs "
                f"{spell(wanted[: len(shape)])}; "
                "check that the weights belong with this config.json"
            )
        return tensor

    def _missing(self, name: str) -> ModelError:
        error = MissingTensorError(
            f"the checkpoint has no tensor {name}{self._nearest(name)}; "
            "check that its weights belong with its config.json and this builder"
        )
        error.name = name
        return error

    def _nearest(self, name: str) -> str:
        place = bisect.bisect(self._sorted, name)
        near = self._sorted[max(place - 4, 0) : place + 4]
        nearest = max(near, key=lambda other: _likeness(name, other), default="")
        return f" (the nearest is {nearest})" if _likeness(name, nearest)[0] > 2 else ""


def other_models(names: Collection[str], prefix: str) -> set[str]:
    """The prefixes under which tensors repeat those of the model that transformers would load."""
    splits = (name.partition(".") for name in names)
    return {a for a, _, b in splits if b in names or f"{prefix}.{b}" in names} - {prefix}


def _likeness(a: str, b: str) -> tuple[int, ...]:
    """How many characters two names share at their starts, and at their ends."""
    ends = (zip(a, b, strict=False), zip(a[::-1], b[::-1], strict=False))
    return tuple(len(list(itertools.takewhile(lambda p: p[0] == p[1], pairs))) for pairs in ends)
