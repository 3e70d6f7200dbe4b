"""DeBERTa v2 and v3: He et al., 2021. Queries and keys each also attend to distances."""

import numpy as np

from graphrt import ops
from graphrt.blocks import activation, attention, layer_norm, linear, split_heads
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.models import heads
from graphrt.models.bert import finish_layer, parts_of
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.layout import BERT_SIZES, ENCODER_HEADS, Layout

LAYOUT = Layout(
    "deberta",
    spares=(
        *ENCODER_HEADS, "lm_predictions", "mask_predictions",
        # Microsoft's checkpoints keep these from pre-training.
        "embeddings.position_embeddings", "embeddings.position_embeddings._weight",
        "embeddings.word_embeddings._weight",
    ),
    sizes=BERT_SIZES | {"embedding_size": ("word_embeddings.weight", 1)},
)  # fmt: skip


@architecture("deberta-v2", layout=LAYOUT)
def deberta(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length, eps = cfg.get("max_position_embeddings", 512), cfg.get("layer_norm_eps", 1e-7)
    x = ops.get_rows(w.embeddings.word_embeddings.weight, text.ids)
    if cfg.get("position_biased_input", True):
        x += ops.get_rows(w.embeddings.position_embeddings.weight, text.positions)
    if cfg.get("type_vocab_size", 0):
        x += ops.get_rows(w.embeddings.token_type_embeddings.weight, text.segments)
    if x.shape[-1] != cfg.get("hidden_size", 1536):
        x = linear(x, w.embeddings.embed_proj, bias=False)
    x = embedded = layer_norm(x, w.embeddings.LayerNorm, eps).named("embeddings")
    for number in range(cfg.get("num_hidden_layers", 24)):
        layer = w.encoder.layer[number]
        context = _disentangled(cfg, w.encoder, layer.attention.self, x, eps)
        x = finish_layer(x, context, parts_of(layer), activation(cfg), eps)
        if number == 0 and cfg.get("conv_kernel_size", 0):
            conv = w.encoder.conv
            x = layer_norm(x + _convolved(cfg, conv, embedded), conv.LayerNorm, eps)
    return x


def _disentangled(cfg: Config, shared: Weights, w: Weights, x: Tensor, eps: float) -> Tensor:
    count, n = cfg.get("num_attention_heads", 24), x.shape[0]
    q, k, v = (linear(x, w[f"{name}_proj"]) for name in ("query", "key", "value"))
    cfg.expect("attention_head_size", fixed(q.shape[-1]) // count)
    kinds = cfg.settings.values.get("pos_att_type") or []
    kinds = [each.strip() for each in kinds.lower().split("|")] if isinstance(kinds, str) else kinds
    terms = [each for each in (("c2p", q, "key"), ("p2c", k, "query")) if each[0] in kinds]
    scale, bias = (fixed(q.shape[-1]) // count * (1 + len(terms))) ** -0.5, None
    for kind, content, partner in terms if cfg.get("relative_attention", False) else ():
        rows, middle, span = _rows_by_distance(cfg)
        table = shared.rel_embeddings.tensor("weight", (2 * span, None))
        if "layer_norm" in cfg.get("norm_rel_ebd", "none").lower():
            table = layer_norm(table, shared.LayerNorm, eps)
        own = "" if cfg.get("share_att_key", False) else "pos_"
        table = split_heads(linear(table, w[f"{own}{partner}_proj"]), count) * scale
        # Only the distances that occur in this text: other's place minus own, from 1 - n up.
        ahead = ops.arange(1 - n, n)
        near = ops.get_rows(rows, middle + (-ahead if kind == "c2p" else ahead))
        near = ops.gather(table, near[None, :, None], axis=1)
        term = ops.relative_mul_mat(near, split_heads(content, count))
        term = term if kind == "c2p" else ops.permute(term, (0, 2, 1))
        bias = term if bias is None else bias + term
    return attention(q, k, v, count, scale=scale, bias=bias)


def _rows_by_distance(cfg: Config) -> tuple[Array, int, int]:
    """The table's row for each query's place minus key's, where 0 is in that list, and its row."""
    limit, count = cfg.get("max_position_embeddings", 512), cfg.get("position_buckets", -1)
    farthest = max(cfg.get("max_relative_positions", -1), 0) or limit
    distance = np.arange(-limit, limit + 1)
    if count > 0:
        exact = count // 2
        spread = np.log(np.maximum(abs(distance), 1) / exact) / np.log((farthest - 1) / exact)
        far = np.sign(distance) * (np.ceil(spread * (exact - 1)) + exact).astype(int)
        distance = np.where(abs(distance) <= exact, distance, far)
    span = count if count > 0 else farthest
    return np.clip(distance + span, 0, 2 * span - 1), limit, span


def _convolved(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    cfg.require("conv_groups", 1)
    size, (n, width) = cfg.get("conv_kernel_size", 0), x.shape
    margin = [np.zeros((size // 2, fixed(width)))] * (size > 1)
    padded = ops.concat([*margin, x, *margin])
    windows = ops.concat([padded[first : first + n] for first in range(size)], axis=-1)
    kernel = w.conv.tensor("weight", (width, width, size))
    weights = ops.reshape(ops.permute(kernel, (0, 2, 1)), (width, -1))
    return activation(cfg, "conv_act", "tanh")(ops.mul_mat(weights, windows) + w.conv.bias)


@deberta.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(activation(cfg, "pooler_hidden_act")(linear(x[:1], w.pooler.dense)), w.classifier)


@deberta.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    eps = cfg.get("layer_norm_eps", 1e-7)
    if cfg.get("legacy", True):
        return heads.fill_mask(cfg, w, x, eps)
    head = w.lm_predictions.lm_head
    x = layer_norm(activation(cfg)(linear(x, head.dense)), head.LayerNorm, eps)
    logits = ops.mul_mat(heads.tied(w.embeddings.word_embeddings), x)
    return logits + w.tensor("lm_predictions.lm_head.bias")


@deberta.sizes
def sizes(cfg: Config) -> Sizes:
    farthest = max(cfg.get("max_relative_positions", -1), 0) or cfg.max_position_embeddings
    span = max(cfg.get("position_buckets", -1), 0) or farthest
    return {"rel_embeddings.weight": (2 * span, cfg.hidden_size), "lm_head.bias": (cfg.vocab_size,)}
