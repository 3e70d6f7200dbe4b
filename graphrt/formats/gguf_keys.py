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

    def require(self, key: str, value: object) -> None:
        """For a key that changes llama.cpp's results, and that no builder honours."""
        if self.get(key, value) != value:
            raise self.settings.refusal(f"{self.prefix}.{key}", str(value).lower())

    def stretching(self, kinds: tuple[str, ...] = ("linear", "yarn")) -> tuple[str, float]:
        """The kind and factor of rotary positions. To llama.cpp, a factor alone is linear."""
        self.require("rope.scaling.attn_factor", 1.0)
        key = "rope.scaling.factor"
        if f"{self.prefix}.{key}" not in self.settings.values:
            key = "rope.scale_linear"  # Its old name.
        kind = self.settings.choice(
            f"{self.prefix}.rope.scaling.type", ("none", "linear", "yarn"), "linear"
        )
        factor = self.get(key, 0.0) or 1.0
        if kind == "none" or (kind, factor) == ("linear", 1):
            return "default", 1.0
        if kind not in kinds:
            raise self.settings.refusal(f"{self.prefix}.{key}", "positions that are not stretched")
        return kind, factor


class Family(NamedTuple):
    config: dict[str, Any]
    names: dict[str, str]
    layers: str  # What comes before a layer's number.
    layer_names: dict[str, str]  # One that ends in "=" takes no "weight" or "bias" after it.
