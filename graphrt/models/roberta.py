"""RoBERTa: Liu et al., 2019. BERT's encoder, with positions that start after the padding id."""

from graphrt.blocks import linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import encoder
from graphrt.models.builder import Tokens, architecture
from graphrt.ops import cumsum, tanh


@architecture("roberta")
def roberta(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    padding = cfg.get("pad_token_id", 1)
    text.max_length = cfg.get("max_position_embeddings", 512) - padding - 1
    counted = text.ids != padding  # Nothing is padded, but a text can spell that token out.
    return encoder(cfg, w, text, cumsum(counted) * counted + padding)


@roberta.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(tanh(linear(x[:1], w.classifier.dense)), w.classifier.out_proj)
