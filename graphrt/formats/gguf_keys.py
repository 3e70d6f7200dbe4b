"""What the readers of each GGUF architecture take, and what they give."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphrt.formats.settings import Settings

# Keys that say again what the tensors' shapes do, or that change nothing in llama.cpp.
_HARMLESS = (
    "vocab_size", "embedding_length", "feed_forward_length", "expert_feed_forward_length",
    "attention.head_count_kv", "attention.key_length", "attention.value_length",
    "attention.value_length_mla", "attention.q_lora_rank", "attention.layer_norm_epsilon",
    "rope.freq_base", "rope.scaling.finetuned", "rope.scaling.original_context_length",
    "classifier.output_labels", "classifier.pooling_type", "classifier.activation",
)  # fmt: skip


@dataclass(frozen=True)
class Keys:
    """The keys under the architecture's own name."""

    settings: Settings
    prefix: str
    _read: set[str] = field(default_factory=set)

    def need(self, key: str, kind: type = int) -> Any:
        return self.settings.need(self._reading(key), kind)

    def get(self, key: str, default: Any) -> Any:
        return self.settings.get(self._reading(key), type(default), default)

    def _reading(self, key: str) -> str:
        self._read.add(whole := f"{self.prefix}.{key}")
        return whole

    def refuse_unread(self) -> None:
        others = (key for key in self.settings.values if not key.startswith(f"{self.prefix}."))
        self.settings.allow({*self._read, *map(self._reading, _HARMLESS), *others})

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
            self._reading("rope.scaling.type"), ("none", "linear", "yarn"), "linear"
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
