"""ELECTRA: Clark et al., 2020. BERT, with embeddings that may be narrower."""

from graphrt import ops
from graphrt.blocks import layer_norm, linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.bert import embeddings, encoder, epsilon
from graphrt.models.builder import Tokens, architecture
from graphrt.models.heads import word_logits
from graphrt.models.layout import BERT_SIZES, ENCODER_HEADS, Layout

LAYOUT = Layout(
    "electra",
    spares=(
        *ENCODER_HEADS, "discriminator_predictions", "generator_predictions", "generator_lm_head",
        "sequence_summary",
        "embeddings_project",  # Google's checkpoints have one even where the widths are equal.
    ),
    sizes=BERT_SIZES | {"embedding_size": ("word_embeddings.weight", 1)},
)  # fmt: skip


@architecture("electra", layout=LAYOUT)
def electra(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 512)
    x = embeddings(cfg, w, text, text.positions)
    if cfg.get("embedding_size", 128) != cfg.get("hidden_size", 256):
        x = linear(x, w.embeddings_project)
    return encoder(cfg, w, x, heads=4)


@electra.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(ops.gelu(linear(x[:1], w.classifier.dense)), w.classifier.out_proj)


@electra.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    head, decoder = w.generator_predictions, w.generator_lm_head
    x = layer_norm(ops.gelu(linear(x, head.dense)), head.LayerNorm, epsilon(cfg))
    return word_logits(cfg, x, decoder, w.embeddings.word_embeddings, decoder)
