"""T5: Raffel et al., 2020. An encoder and a decoder, with learned biases for distances."""

from graphrt import ops
from graphrt.blocks import (
    activation,
    attention,
    buckets,
    cached_attention,
    distances,
    linear,
    rms_norm,
)
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import architecture
from graphrt.models.context import Context
from graphrt.models.heads import tied
from graphrt.models.layout import Layout
from graphrt.models.llama import in_heads

_FEED_FORWARDS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
    "gated-relu": "relu",
}
LAYOUT = Layout(
    spares=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",),  # Never trained.
    copies={f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")},
    sizes={
        "vocab_size": ("shared.weight", 0),
        "d_model": ("shared.weight", 1),
        "d_ff": ("wo.weight", 1),
        "relative_attention_num_buckets": ("relative_attention_bias.weight", 0),
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    causal=None,
)


@architecture("t5", decoder=True, layout=LAYOUT)
def t5(cfg: Config, w: Weights, text: Context) -> Tensor:
    cfg.require("is_encoder_decoder", True)
    read = _encoder(cfg, w.encoder, ops.get_rows(w.shared.weight, text.source))
    x = ops.get_rows(w.shared.weight, text.ids)
    bias = _bias(cfg, w.decoder, text.distances, causal=True)

    def attend(x: Tensor, w: Weights, both: Tensor, **options: Tensor) -> Tensor:
        q, (k, v) = in_heads(_times(x, w.q), cfg.d_kv), ops.split(both, 2)
        return _times(ops.reshape(cached_attention(q, k, v, scale=1, **options), ("n", -1)), w.o)

    def keys_and_values(x: Tensor, w: Weights) -> Tensor:
        return ops.concat([in_heads(_times(x, w[name]), cfg.d_kv) for name in "kv"], axis=-1)

    for number in range(cfg.get("num_decoder_layers", cfg.num_layers)):
        own, across, last = (w.decoder.block[number].layer[part] for part in range(3))
        y = _norm(cfg, x, own.layer_norm)
        earlier = text.remember(keys_and_values(y, own.SelfAttention))
        x += attend(y, own.SelfAttention, earlier, bias=bias, visible=text.visible)
        source = text.once(keys_and_values(read, across.EncDecAttention))
        x += attend(_norm(cfg, x, across.layer_norm), across.EncDecAttention, source)
        x = _fed_forward(cfg, x, last).named("layer.#.output")
    x, is_tied = _norm(cfg, x, w.decoder.final_layer_norm), cfg.get("tie_word_embeddings", True)
    x = x * cfg.d_model**-0.5 if cfg.get("scale_decoder_outputs", is_tied) else x
    return ops.mul_mat(tied(w.shared) if is_tied and "lm_head" not in w else w.lm_head.weight, x)


def _encoder(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    bias = _bias(cfg, w, distances("m"), causal=False)
    for number in range(cfg.num_layers):
        first, last = (w.block[number].layer[part] for part in range(2))
        y = _norm(cfg, x, first.layer_norm)
        q, k, v = (_times(y, first.SelfAttention[name]) for name in "qkv")
        x += _times(attention(q, k, v, cfg.num_heads, scale=1, bias=bias), first.SelfAttention.o)
        x = _fed_forward(cfg, x, last)
    return _norm(cfg, x, w.final_layer_norm)


def _bias(cfg: Config, w: Weights, distance: Tensor, causal: bool) -> Tensor:
    count = cfg.get("relative_attention_num_buckets", 32)
    farthest = cfg.get("relative_attention_max_distance", 128)
    table = w.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    learned = ops.get_rows(table, buckets(distance, count, farthest, causal=causal))
    return ops.permute(learned, (2, 0, 1))


def _fed_forward(cfg: Config, x: Tensor, layer: Weights) -> Tensor:
    kind = cfg.settings.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
    act, w = activation(cfg, "dense_act_fn", _FEED_FORWARDS[kind]), layer.DenseReluDense
    y, gated = _norm(cfg, x, layer.layer_norm), cfg.get("is_gated_act", kind.startswith("gated"))
    hidden = act(_times(y, w.wi_0)) * _times(y, w.wi_1) if gated else act(_times(y, w.wi))
    return x + _times(hidden, w.wo)


def _norm(cfg: Config, x: Tensor, w: Weights) -> Tensor:
    return rms_norm(x, w, cfg.get("layer_norm_epsilon", 1e-6))


def _times(x: Tensor, w: Weights) -> Tensor:
    return linear(x, w, bias=False)
