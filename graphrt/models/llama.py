"""Llama (Touvron et al., 2023) and Qwen2: pre-norm, rotary and gated, with shared key heads."""

from collections.abc import Callable
from functools import partial

from graphrt import ops
from graphrt.blocks import activation, cached_attention, linear, rms_norm, rope
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.blocks.rope import scaled_length
from graphrt.formats.gguf_decoders import INTERLEAVED, QKV_BIAS
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import architecture
from graphrt.models.context import Context
from graphrt.models.heads import tied
from graphrt.models.layout import Layout

Attend = Callable[[Tensor, Weights], Tensor]
Mix = Callable[[Tensor, Weights, int], Tensor]  # Also takes the layer's number.
SIZES = {
    "vocab_size": ("embed_tokens.weight", 0),
    "hidden_size": ("embed_tokens.weight", 1),
    "intermediate_size": ("mlp.up_proj.weight", 0),
}


@architecture("llama", "qwen2", decoder=True, layout=Layout("model", (), sizes=SIZES, causal=True))
def llama(cfg: Config, w: Weights, text: Context) -> Tensor:
    is_qwen = cfg.model_type == "qwen2"
    if is_qwen:
        cfg.require("use_sliding_window", False)
    else:
        cfg.require("sliding_window", None)
    biased = not is_qwen and cfg.get("attention_bias", False)
    qkv_biased = cfg.get(QKV_BIAS, biased or is_qwen)
    depth = cfg.get("head_dim", cfg.hidden_size // cfg.num_attention_heads)
    slowing = w.rope_freqs.weight if "rope_freqs" in w else None  # GGUF's form of stretching.
    interleaved = cfg.get(INTERLEAVED, False)
    rotate = rope(cfg, text.positions, depth, interleaved=interleaved, slowing=slowing)

    def attend(x: Tensor, w: Weights) -> Tensor:
        q, k, v = (in_heads(linear(x, w[f"{name}_proj"], bias=qkv_biased), depth) for name in "qkv")
        cfg.expect("num_attention_heads", q.shape[1])
        cfg.expect("num_key_value_heads", k.shape[1])
        k, v = ops.split(text.remember(ops.concat([rotate(k), v], axis=-1)), 2)
        context = cached_attention(rotate(q), k, v, visible=text.visible)
        return linear(ops.reshape(context, ("n", -1)), w.o_proj, bias=biased)

    return layers(cfg, w, text, attend, lambda x, w, _: gated(cfg, x, w))


def layers(cfg: Config, w: Weights, text: Context, attend: Attend, mix: Mix) -> Tensor:
    """From ids to logits, with the two halves of each layer left to the caller."""
    cfg.require("attention_chunk_size", None)
    if set(cfg.settings.series("layer_types", str)) - {"full_attention"}:
        raise cfg.settings.refusal("layer_types", "full_attention in every layer")
    text.usual_length = cfg.get("max_position_embeddings", 2048)
    text.max_length, eps = scaled_length(cfg, text.usual_length), cfg.get("rms_norm_eps", 1e-6)
    x = ops.get_rows(w.embed_tokens.weight, text.ids).named("embeddings")
    for number in range(cfg.num_hidden_layers):
        layer = w.layers[number]
        x += attend(rms_norm(x, layer.input_layernorm, eps), layer.self_attn)
        x += mix(rms_norm(x, layer.post_attention_layernorm, eps), layer.mlp, number)
        x.named("layer.#.output")
    is_tied = cfg.get("tie_word_embeddings", False) and "lm_head" not in w
    head = tied(w.embed_tokens) if is_tied else w.lm_head.weight
    return ops.mul_mat(head, rms_norm(x, w.norm, eps))


def gated(cfg: Config, x: Tensor, w: Weights) -> Tensor:
    project = partial(linear, bias=cfg.get("mlp_bias", False))
    gate = activation(cfg, default="silu")(project(x, w.gate_proj))
    return project(gate * project(x, w.up_proj), w.down_proj)


def in_heads(x: Tensor, depth: int) -> Tensor:
    return ops.reshape(x, (x.shape[0], fixed(x.shape[1]) // depth, depth))
