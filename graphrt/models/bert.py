"""BERT: Devlin et al., 2019."""

from graphrt.blocks import activation, attention, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Tokens, architecture
from graphrt.ops import get_rows


@architecture("bert")
def bert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    return encoder(cfg, w, text, text.positions)


def encoder(cfg: Config, w: Weights, text: Tokens, positions: Tensor) -> Tensor:
    """One text's hidden states, [n, width]."""
    cfg.require("position_embedding_type", "absolute")
    cfg.require("is_decoder", False)
    eps, heads = cfg.get("layer_norm_eps", 1e-12), cfg.get("num_attention_heads", 12)
    x = get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += get_rows(w.embeddings.token_type_embeddings.weight, text.segments)
    x += get_rows(w.embeddings.position_embeddings.weight, positions)
    x = layer_norm(x, w.embeddings.LayerNorm, eps).named("embeddings")
    for number in range(cfg.get("num_hidden_layers", 12)):
        layer = w.encoder.layer[number]
        q, k, v = (linear(x, layer.attention.self[name]) for name in ("query", "key", "value"))
        merge = layer.attention.output
        x = layer_norm(x + linear(attention(q, k, v, heads), merge.dense), merge.LayerNorm, eps)
        x.named("layer.#.attended")
        hidden = activation(cfg)(linear(x, layer.intermediate.dense))
        x = layer_norm(x + linear(hidden, layer.output.dense), layer.output.LayerNorm, eps)
        x.named("layer.#.output")
    return x
