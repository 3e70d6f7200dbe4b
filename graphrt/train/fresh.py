"""New tensors for those that a checkpoint lacks: a head's, or all of a model's."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from graphrt.blocks.checkpoint import Config
from graphrt.errors import ModelError
from graphrt.graph.sizes import Dim, fixed
from graphrt.graph.sources import constant
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Architecture, Sizes

LABELLED = ("classifier", "classifier.out_proj")  # The products that have a row for each label.


class Fresh:
    """A product has `hidden_size` rows, and a list `num_hidden_layers` parts, unless sizes say."""

    def __init__(self, cfg: Config, architecture: Architecture, seed: int, whole: bool) -> None:
        self._cfg, self._seed, self._whole, self.made = cfg, seed, whole, list[Tensor]()
        self._sizes = {**(_berts(cfg) if whole else {}), **dict.fromkeys(LABELLED, cfg.num_labels)}
        if whole or not architecture.is_built_in:
            self._sizes |= architecture.own_sizes(cfg)

    def has(self, name: str) -> bool:
        return not isinstance(self._size(name), int | None)

    def count(self, name: str) -> int:
        return int(self._size(name) or self._cfg.num_hidden_layers) if self._whole else 0

    def make(self, name: str, shape: tuple[Dim | None, ...] | None) -> Tensor:
        known = self._size(name)
        if known is None and shape is None:
            raise ModelError(
                f"there is no tensor {name}, and its shape is not known; "
                "give it in a function under @builder.sizes"
            )
        if known is None and shape is not None:
            rows: Any = self._size(name.removesuffix(".weight"))
            rows = rows or self._cfg.get("hidden_size", shape[-1])
            known = tuple(fixed(rows if size is None else size) for size in shape)
        if isinstance(known, np.ndarray):
            values = known
        elif len(known) == 1:
            values = np.full(known, float(name.endswith("weight")))
        else:  # Each has its own generator, so that the order of building does not matter.
            random = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
            spread = self._cfg.get("initializer_range", 0.02)
            values = random.standard_normal(known, np.float32) * spread
        self.made.append(constant(name, values.astype(np.float32))())
        return self.made[-1]

    def _size(self, name: str) -> Any:
        endings = [ending for ending in self._sizes if f".{name}".endswith(f".{ending}")]
        return self._sizes[max(endings, key=len)] if endings else None


def _berts(cfg: Config) -> Sizes:
    tables = {
        "word_embeddings": cfg.vocab_size,
        "position_embeddings": cfg.max_position_embeddings,
        "token_type_embeddings": cfg.type_vocab_size,
    }
    width = cfg.get("embedding_size", cfg.hidden_size)
    return {f"{name}.weight": (rows, width) for name, rows in tables.items()} | {
        "intermediate.dense": cfg.intermediate_size,
        "generator_predictions.dense": width,
        "predictions.dense": width,
    }
