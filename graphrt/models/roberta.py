"""RoBERTa (Liu et al., 2019), XLM-RoBERTa and CamemBERT: BERT, with positions that start later."""

from graphrt import ops
from graphrt.blocks import layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import embeddings, encoder, epsilon
from graphrt.models.builder import Tokens, architecture
from graphrt.models.heads import word_logits
from graphrt.models.layout import BERT_SIZES, Layout


@architecture("roberta", "xlm-roberta", "camembert", layout=Layout("roberta", sizes=BERT_SIZES))
def roberta(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    positions = positions_after(cfg.get("pad_token_id", 1), cfg, text)
    return encoder(cfg, w, embeddings(cfg, w, text, positions))


def positions_after(padding: int, cfg: Config, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512) - padding - 1
    counted = text.ids != padding  # Nothing is padded, but a text can spell that token out.
    return ops.cumsum(counted) * counted + padding


@roberta.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(ops.tanh(linear(x[:1], w.classifier.dense)), w.classifier.out_proj)


@roberta.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    x = layer_norm(ops.gelu(linear(x, w.lm_head.dense)), w.lm_head.layer_norm, epsilon(cfg))
    return word_logits(cfg, x, w.lm_head.decoder, w.embeddings.word_embeddings, w.lm_head)
