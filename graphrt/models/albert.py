"""ALBERT: Lan et al., 2020. Narrow embeddings, and layers that share their weights."""

from graphrt import ops
from graphrt.blocks import activation, attention, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import embeddings, epsilon, finish_layer
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.heads import word_logits
from graphrt.models.layout import BERT_SIZES, ENCODER_HEADS, Layout

LAYOUT = Layout(
    "albert",
    spares=(*ENCODER_HEADS, "predictions", "sop_classifier"),
    sizes=BERT_SIZES
    | {
        "embedding_size": ("word_embeddings.weight", 1),
        "hidden_size": ("ffn.weight", 1),
        "intermediate_size": ("ffn.weight", 0),
    },
)


@architecture("albert", layout=LAYOUT)
def albert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    x = linear(embeddings(cfg, w, text, text.positions), w.encoder.embedding_hidden_mapping_in)
    depth, groups = cfg.get("num_hidden_layers", 12), cfg.get("num_hidden_groups", 1)
    for number in range(depth):
        group = w.encoder.albert_layer_groups[int(number / (depth / groups))]
        for layer in (group.albert_layers[n] for n in range(cfg.get("inner_group_num", 1))):
            q, k, v = (linear(x, layer.attention[name]) for name in ("query", "key", "value"))
            context = attention(q, k, v, cfg.get("num_attention_heads", 64))
            parts = [layer.attention.dense, layer.attention.LayerNorm, layer.ffn, layer.ffn_output]
            parts.append(layer.full_layer_layer_norm)
            x = finish_layer(x, context, parts, activation(cfg, default="gelu_new"), epsilon(cfg))
    return x


@albert.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(ops.tanh(linear(x[:1], w.pooler)), w.classifier)


@albert.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    head = w.predictions
    x = activation(cfg, default="gelu_new")(linear(x, head.dense))
    x = layer_norm(x, head.LayerNorm, epsilon(cfg))
    return word_logits(cfg, x, head.decoder, w.embeddings.word_embeddings, head)


@albert.sizes
def sizes(cfg: Config) -> Sizes:
    return {"ffn": cfg.intermediate_size}
