"""DistilBERT: Sanh et al., 2019."""

from graphrt import ops
from graphrt.blocks import activation, attention, layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import finish_layer
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.heads import word_logits
from graphrt.models.layout import BERT_SIZES, ENCODER_HEADS, Layout

EPS = 1e-12  # Fixed by the architecture; its config has no such setting.
LAYOUT = Layout(
    "distilbert",
    spares=(
        *ENCODER_HEADS,
        "pre_classifier",
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
    ),
    sizes=BERT_SIZES | {"dim": ("lin1.weight", 1), "hidden_dim": ("lin1.weight", 0)},
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
)


@architecture("distilbert", layout=LAYOUT)
def distilbert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    x = ops.get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += ops.get_rows(w.embeddings.position_embeddings.weight, text.positions)
    x = layer_norm(x, w.embeddings.LayerNorm, EPS).named("embeddings")
    for number in range(cfg.get("n_layers", 6)):
        layer = w.transformer.layer[number]
        q, k, v = (linear(x, layer.attention[name]) for name in ("q_lin", "k_lin", "v_lin"))
        context = attention(q, k, v, cfg.get("n_heads", 12))
        parts = ("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm")
        x = finish_layer(x, context, [layer[p] for p in parts], activation(cfg, "activation"), EPS)
    return x


@distilbert.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(ops.relu(linear(x[:1], w.pre_classifier)), w.classifier)


@distilbert.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    x = activation(cfg, "activation")(linear(x, w.vocab_transform))
    x = layer_norm(x, w.vocab_layer_norm, EPS)
    return word_logits(cfg, x, w.vocab_projector, w.embeddings.word_embeddings, w.vocab_projector)


@distilbert.sizes
def sizes(cfg: Config) -> Sizes:
    return {"lin1": cfg.intermediate_size}
