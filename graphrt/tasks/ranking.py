"""A cross-encoder's scores, as sentence-transformers' `CrossEncoder.predict` gives them."""

from __future__ import annotations

from dataclasses import dataclass

from graphrt.blocks.checkpoint import Config
from graphrt.blocks.layers import ACTIVATIONS
from graphrt.errors import ModelError
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.sentence import activation_of
from graphrt.graph.tensor import Tensor


@dataclass(frozen=True)
class Ranked:
    index: int  # Among the documents as they were given.
    score: float


def relevance(checkpoint: Checkpoint, logits: Tensor) -> Tensor:
    if logits.shape[1] != 1:
        raise ModelError(
            f"{checkpoint.name} gives {logits.shape[1]} scores for a pair, and ranking needs one; "
            "classify the pairs instead"
        )
    cfg = Config(checkpoint.settings)
    torch_class = (
        checkpoint.sentence.activation
        or cfg.section("sentence_transformers").get("activation_fn", "")
        or cfg.get("sbert_ce_default_activation_function", "torch.nn.Sigmoid")
    )
    return ACTIVATIONS[activation_of(torch_class, checkpoint.name)](logits)[0]
