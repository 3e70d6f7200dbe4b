"""What a family's checkpoints hold, so that nothing in one is passed over in silence.

A tensor that the graph does not read must be a known spare. A config key is harmless if
transformers does not read it either; tests/test_configs.py changes each one that it does read.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from graphrt.blocks.checkpoint import Config, other_models
from graphrt.formats.adapters import UNADAPTED
from graphrt.formats.tensors import Tensors

_BUFFERS = ("position_ids", "token_type_ids", "inv_freq", "original_inv_freq")
_TABLES = ("word_embeddings.weight", "tok_embeddings.weight", "embed_tokens.weight")
# The modules that transformers' classes put after an encoder. A checkpoint often keeps those of
# its pre-training, even under another family's model_type.
ENCODER_HEADS = (
    "pooler", "classifier", "qa_outputs", "lm_head", "cls.predictions", "cls.seq_relationship",
)  # fmt: skip
BERT_SIZES = {
    "vocab_size": ("word_embeddings.weight", 0),
    "type_vocab_size": ("token_type_embeddings.weight", 0),
    "max_position_embeddings": ("position_embeddings.weight", 0),
    "hidden_size": ("intermediate.dense.weight", 1),
    "intermediate_size": ("intermediate.dense.weight", 0),
}


@dataclass(frozen=True)
class Layout:
    prefix: str = ""  # What transformers puts before the names of the model under a head.
    spares: tuple[str, ...] = ENCODER_HEADS  # Modules and tensors that may go wholly unread.
    declared_spares: Callable[[Config], Iterable[str]] = lambda cfg: ()
    copies: Mapping[str, str] = field(default_factory=dict)  # Spare if equal to the second.
    # The config keys that state a size: the end of a tensor's name, and an axis of it.
    sizes: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other names for config keys.
    causal: bool | None = False  # None for an encoder and a decoder together.
    # Whether it was published with code of its own, which its builder follows.
    has_own_code: bool = False

    def check_config(self, cfg: Config) -> None:
        """Refuse what transformers acts on in every family, and no builder honours."""
        cfg.require("is_causal", self.causal)
        cfg.require("pruned_heads", {})
        cfg.require("per_layer_config", {})
        for alias, key in self.aliases.items():
            if alias in cfg and cfg[alias] != cfg.get(key, None):
                raise cfg.settings.refusal(alias, f"that value under {key} too")
        classes = cfg.section("auto_map").settings.values
        if not self.has_own_code and any(name.startswith("AutoModel") for name in classes):
            raise cfg.settings.refusal(
                "auto_map",
                "a model without code of its own; write that code as a builder, "
                "or remove auto_map if the model is the standard one",
            )

    def check_sizes(self, cfg: Config, tensors: Tensors, read: Collection[str]) -> None:
        """A config that is wrong about these was written for other weights."""
        names = [name for name in tensors if name in read]
        for key, (ending, axis) in self.sizes.items():
            name = next((name for name in names if f".{name}".endswith(f".{ending}")), None)
            if name:
                cfg.expect(key, tensors.shape(name)[axis])

    def unexplained(self, cfg: Config, tensors: Tensors, read: Collection[str]) -> list[str]:
        """The tensors that the graph does not read, though its results may depend on them."""
        unread = [name for name in tensors if name not in read]
        if not unread:
            return []
        # The model may have been saved under a prefix that is not its family's.
        tables = (name.partition(".") for name in read if name.endswith(_TABLES))
        own = next((f"{a}." for a, _, b in tables if b.startswith("embeddings.")), "")
        own = own or f"{self.prefix}."
        bare = {name.removeprefix(own) for name in read}
        # A head that is partly read may be a head of another design.
        spares = tuple(
            f"{spare}."
            for spare in (*self.spares, *self.declared_spares(cfg))
            if not any(f"{name}.".startswith(f"{spare}.") for name in bare)
        )
        # A second model, such as a teacher, is whole: it has an embedding table of its own.
        with_tables = {name.partition(".")[0] for name in unread if name.endswith(_TABLES)}
        others = with_tables & other_models(tensors, self.prefix)

        def is_harmless(name: str) -> bool:
            module, _, leaf = name.rpartition(".")
            return (
                leaf in _BUFFERS
                or name.endswith(UNADAPTED)
                or name.partition(".")[0] in others
                or f"{name.removeprefix(own)}.".startswith(spares)
                or (leaf == "bias" and f"{module}.decoder.bias" in read)  # They are tied.
                or (name in self.copies and _are_equal(tensors, name, self.copies[name]))
            )

        return [name for name in unread if not is_harmless(name)]


def _are_equal(tensors: Tensors, name: str, original: str) -> bool:
    a, b = tensors[name], tensors[original]
    return a.identity == b.identity or (a.dtype == b.dtype and np.array_equal(a.array, b.array))
