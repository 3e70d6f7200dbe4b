"""What the readers of each GGUF architecture take, and what they give."""

from __future__ import annotations

from typing import Any, NamedTuple

from graphrt.formats.settings import Settings


class Keys(NamedTuple):
    """The keys under the architecture's own name."""

    settings: Settings
    prefix: str

    def need(self, key: str, kind: type = int) -> Any:
        return self.settings.need(f"{self.prefix}.{key}", kind)

    def get(self, key: str, default: Any) -> Any:
        return self.settings.get(f"{self.prefix}.{key}", type(default), default)


class Family(NamedTuple):
    config: dict[str, Any]
    names: dict[str, str]
    layers: str  # What comes before a layer's number.
    layer_names: dict[
        str, str
    ]  # One that ends in "=" is whole, with no "weight" or "bias" to come.
