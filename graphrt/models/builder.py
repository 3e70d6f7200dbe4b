"""What a builder is handed, and the registry that finds one by a config's `model_type`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphrt import ops
from graphrt.errors import ModelError
from graphrt.formats.settings import Settings
from graphrt.formats.tensors import Stored
from graphrt.graph.sources import Constant
from graphrt.graph.tensor import Tensor
from graphrt.ops.numbers import Widen

T = TypeVar("T")


class Config:
    """A checkpoint's config.json."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def get(self, key: str, default: T) -> T:
        """A setting, which must have the default's type."""
        value: Any = self.settings.values.get(key)
        if isinstance(default, float) and type(value) is int:
            return float(value)  # type: ignore[return-value]
        return self.settings.get(key, type(default), default)

    def require(self, key: str, supported: object) -> None:
        """Refuse a config that asks for something that the builder does not do."""
        if self.get(key, supported) != supported:
            raise self.settings.refusal(key, str(supported).lower())


class Weights:
    """A checkpoint's tensors by their own names: `w.encoder.layer[0].output.dense.weight`.

    A name is found with or without one leading prefix, such as `bert.`.
    """

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors, self._path = tensors, ""
        self._made: dict[str, Tensor] = {}
        self._names = {name.partition(".")[2]: name for name in tensors} | {n: n for n in tensors}

    def __getitem__(self, name: str | int) -> Weights:
        child = object.__new__(Weights)
        vars(child).update(vars(self), _path=f"{self._path}{name}.")
        return child

    def __getattr__(self, name: str) -> Weights:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: str) -> bool:
        return self._path + name in self._names

    def __str__(self) -> str:
        return self._path.removesuffix(".")

    def tensor(self, name: str) -> Tensor:
        """The named tensor as f32, whatever it is stored as."""
        name = self._names.get(self._path + name, self._path + name)
        if name not in self._made:
            stored = Constant(name, *self._tensors[name])()
            self._made[name] = stored if stored.dtype == "f32" else Widen()(stored)
        return self._made[name]

    @property
    def weight(self) -> Tensor:
        return self.tensor("weight")

    @property
    def bias(self) -> Tensor:
        return self.tensor("bias")


@dataclass
class Tokens:
    """One text, as i32 tensors of length n."""

    ids: Tensor
    segments: Tensor  # 0, or 1 in the second text of a pair.
    max_length: int | None = None  # A builder with a table of positions sets this.

    @property
    def positions(self) -> Tensor:
        return ops.arange(self.ids.shape[0])


Encoder = Callable[[Config, Weights, Tokens], Tensor]
Head = Callable[[Config, Weights, Tensor], Tensor]


@dataclass
class Architecture:
    """A builder from tokens to hidden states [n, width], and the heads that can follow it."""

    encode: Encoder
    heads: dict[str, Head] = field(default_factory=dict)

    def __call__(self, cfg: Config, w: Weights, text: Tokens) -> Tensor:
        return self.encode(cfg, w, text)

    def head(self, task: str) -> Callable[[Head], Head]:
        """Register the builder from hidden states to a task's logits."""

        def register(head: Head) -> Head:
            self.heads[task] = head
            return head

        return register


_ARCHITECTURES: dict[str, Architecture] = {}


def architecture(model_type: str) -> Callable[[Encoder], Architecture]:
    """Register a builder for the checkpoints whose config.json has this `model_type`."""

    def register(encode: Encoder) -> Architecture:
        _ARCHITECTURES[model_type] = Architecture(encode)
        return _ARCHITECTURES[model_type]

    return register


def find_architecture(cfg: Config) -> Architecture:
    if (model_type := cfg.get("model_type", "")) not in _ARCHITECTURES:
        raise ModelError(
            f"{cfg.settings.path} has model_type {model_type!r}, for which there is no builder; "
            f"graphrt runs {', '.join(sorted(_ARCHITECTURES))}"
        )
    return _ARCHITECTURES[model_type]
