"""DistilBERT: Sanh et al., 2019."""

from graphrt.blocks import activation, attention, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Tokens, architecture
from graphrt.ops import get_rows, relu

EPS = 1e-12  # Fixed by the architecture; its config has no such setting.


@architecture("distilbert")
def distilbert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    x = get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += get_rows(w.embeddings.position_embeddings.weight, text.positions)
    x = layer_norm(x, w.embeddings.LayerNorm, EPS).named("embeddings")
    for number in range(cfg.get("n_layers", 6)):
        layer = w.transformer.layer[number]
        q, k, v = (linear(x, layer.attention[name]) for name in ("q_lin", "k_lin", "v_lin"))
        context = attention(q, k, v, cfg.get("n_heads", 12))
        x = layer_norm(x + linear(context, layer.attention.out_lin), layer.sa_layer_norm, EPS)
        x.named("layer.#.attended")
        hidden = activation(cfg, "activation")(linear(x, layer.ffn.lin1))
        x = layer_norm(x + linear(hidden, layer.ffn.lin2), layer.output_layer_norm, EPS)
        x.named("layer.#.output")
    return x


@distilbert.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(relu(linear(x[:1], w.pre_classifier)), w.classifier)
