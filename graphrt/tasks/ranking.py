"""A cross-encoder's scores, as sentence-transformers' `CrossEncoder.predict` gives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.blocks.checkpoint import Config
from graphrt.blocks.layers import ACTIVATIONS
from graphrt.errors import ModelError
from graphrt.formats.sentence import SentenceSettings, activation_of
from graphrt.graph.graph import Graph
from graphrt.graph.tensor import Tensor
from graphrt.tasks.usage import has_labels_of_pairs


@dataclass(frozen=True)
class Ranked:
    index: int  # Among the documents as they were given.
    score: float


def add_entry(graph: Graph, logits: Tensor, cfg: Config, activation: str | None) -> dict[str, str]:
    """Returns the reason if the classifier cannot rank. It is still good for classifying."""
    if logits.shape[1] != 1:
        return {"score": f"it gives {logits.shape[1]} scores for a pair, and ranking needs one"}
    try:
        torch_class = (
            activation
            or cfg.section("sentence_transformers").get("activation_fn", "")
            or cfg.get("sbert_ce_default_activation_function", "torch.nn.Sigmoid")
        )
        graph.output("relevance", ACTIVATIONS[activation_of(torch_class, "it")](logits)[0])
    except ModelError as error:
        return {"score": str(error).replace(str(cfg.settings.path), "its config")}
    graph.entry("score", ["relevance"])
    return {}


def is_cross_encoder(cfg: Config, sentence: SentenceSettings, labels: list[str]) -> bool:
    """Whether a classifier was trained to read two texts together."""
    if sentence.kind:
        return sentence.kind == "CrossEncoder"
    marked = "sentence_transformers" in cfg or "sbert_ce_default_activation_function" in cfg
    return marked or has_labels_of_pairs(labels)


def best_first(scores: Any, top_k: int | None = None) -> list[Ranked]:
    order = np.argsort(-np.asarray(scores), kind="stable")[:top_k].tolist()
    return [Ranked(index, float(scores[index])) for index in order]
