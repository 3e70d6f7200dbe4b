"""BERT's heads, which every architecture has until it registers its own."""

from collections.abc import Callable

from graphrt.blocks import activation, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.formats.adapters import UNADAPTED
from graphrt.graph.tensor import Tensor
from graphrt.ops import mul_mat, tanh

Head = Callable[[Config, Weights, Tensor], Tensor]


def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(tanh(linear(x[:1], w.pooler.dense)), w.classifier)


def tag(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(x, w.classifier)


def answer(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(x, w.qa_outputs)


def fill_mask(cfg: Config, w: Weights, x: Tensor, eps: float = 1e-12) -> Tensor:
    head = w.cls.predictions
    x = activation(cfg)(linear(x, head.transform.dense))
    norm = head.transform["layer_norm" if "layer_norm" in head.transform else "LayerNorm"]
    x = layer_norm(x, norm, cfg.get("layer_norm_eps", eps))
    return word_logits(cfg, x, head.decoder, w.embeddings.word_embeddings, head)


def word_logits(
    cfg: Config, x: Tensor, decoder: Weights, table: Weights, biased: Weights | None
) -> Tensor:
    """What a decoder shares with the word `table` or with `biased` is often saved only there."""
    is_tied = cfg.get("tie_word_embeddings", True) and "weight" not in decoder
    logits = mul_mat(tied(table) if is_tied else decoder.weight, x)
    if biased is None:
        return logits
    return logits + (decoder if "bias" in decoder else biased).tensor("bias", logits.shape[-1:])


def tied(table: Weights) -> Tensor:
    """An embedding table as a head's matrix. An adapter of the table does not change the head."""
    return table.tensor(UNADAPTED if UNADAPTED in table else "weight")


STANDARD_HEADS: dict[str, Head] = {
    "classify": classify,
    "tag": tag,
    "answer": answer,
    "fill_mask": fill_mask,
}
