"""MPNet: Song et al., 2020. RoBERTa's positions and heads, and a learned relative bias."""

from graphrt import ops
from graphrt.blocks import activation, attention, buckets, distances, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import epsilon, finish_layer, parts_of
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.layout import BERT_SIZES, Layout
from graphrt.models.roberta import positions_after, roberta

LAYOUT = Layout(
    "mpnet",
    sizes=BERT_SIZES | {"relative_attention_num_buckets": ("relative_attention_bias.weight", 0)},
)


@architecture("mpnet", layout=LAYOUT)
def mpnet(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    x = ops.get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += ops.get_rows(w.embeddings.position_embeddings.weight, positions_after(1, cfg, text))
    x = layer_norm(x, w.embeddings.LayerNorm, epsilon(cfg)).named("embeddings")
    learned = ops.get_rows(w.encoder.relative_attention_bias.weight, buckets(distances()))
    bias = ops.permute(learned, (2, 0, 1))
    for number in range(cfg.get("num_hidden_layers", 12)):
        layer = w.encoder.layer[number]
        q, k, v = (linear(x, layer.attention.attn[name]) for name in "qkv")
        context = attention(q, k, v, cfg.get("num_attention_heads", 12), bias=bias)
        parts = [layer.attention.attn.o, layer.attention.LayerNorm, *parts_of(layer)[2:]]
        x = finish_layer(x, context, parts, activation(cfg), epsilon(cfg))
    return x


mpnet.heads |= roberta.heads


@mpnet.sizes
def sizes(cfg: Config) -> Sizes:
    return {"relative_attention_bias.weight": (32, cfg.num_attention_heads)}
