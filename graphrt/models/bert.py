"""BERT: Devlin et al., 2019. Its relatives are made of these parts too."""

from collections.abc import Callable, Sequence

from graphrt.blocks import activation, attention, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Tokens, architecture
from graphrt.models.layout import BERT_SIZES, Layout
from graphrt.ops import get_rows


@architecture("bert", layout=Layout("bert", sizes=BERT_SIZES))
def bert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    return encoder(cfg, w, embeddings(cfg, w, text, text.positions))


def embeddings(cfg: Config, w: Weights, text: Tokens, positions: Tensor) -> Tensor:
    cfg.require("position_embedding_type", "absolute")
    x = get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += get_rows(w.embeddings.token_type_embeddings.weight, text.segments)
    x += get_rows(w.embeddings.position_embeddings.weight, positions)
    return layer_norm(x, w.embeddings.LayerNorm, epsilon(cfg)).named("embeddings")


def encoder(cfg: Config, w: Weights, x: Tensor, heads: int = 12) -> Tensor:
    """`heads` is for a config that does not say."""
    cfg.require("is_decoder", False)
    for number in range(cfg.get("num_hidden_layers", 12)):
        layer = w.encoder.layer[number]
        q, k, v = (linear(x, layer.attention.self[name]) for name in ("query", "key", "value"))
        context = attention(q, k, v, cfg.get("num_attention_heads", heads))
        x = finish_layer(x, context, parts_of(layer), activation(cfg), epsilon(cfg))
    return x


def finish_layer(
    x: Tensor,
    context: Tensor,
    parts: Sequence[Weights],
    act: Callable[[Tensor], Tensor],
    eps: float,
) -> Tensor:
    """All of a post-norm layer that follows its attention."""
    merge, first_norm, up, down, second_norm = parts
    x = layer_norm(x + linear(context, merge), first_norm, eps).named("layer.#.attended")
    hidden = act(linear(x, up))
    return layer_norm(x + linear(hidden, down), second_norm, eps).named("layer.#.output")


def parts_of(layer: Weights) -> list[Weights]:
    merge, out = layer.attention.output, layer.output
    return [merge.dense, merge.LayerNorm, layer.intermediate.dense, out.dense, out.LayerNorm]


def epsilon(cfg: Config) -> float:
    return cfg.get("layer_norm_eps", 1e-12)
