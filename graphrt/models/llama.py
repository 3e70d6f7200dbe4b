"""Llama (Touvron et al., 2023) and Qwen2: pre-norm, rotary and gated, with shared key heads."""

from collections.abc import Callable

from graphrt import ops
from graphrt.blocks import activation, cached_attention, linear, rms_norm, rope
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import architecture
from graphrt.models.context import Context

Attend = Callable[[Tensor, Weights], Tensor]
Mix = Callable[[Tensor, Weights, int], Tensor]  # Also takes the layer's number.


@architecture("llama", "qwen2", decoder=True)
def llama(cfg: Config, w: Weights, text: Context) -> Tensor:
    cfg.require("use_sliding_window", False)
    depth = cfg.get("head_dim", cfg.hidden_size // cfg.num_attention_heads)
    slowing = w.rope_freqs.weight if "rope_freqs" in w else None  # GGUF's form of stretching.
    interleaved = cfg.get("rope_interleave", False)
    rotate = rope(cfg, text.positions, depth, interleaved=interleaved, slowing=slowing)

    def attend(x: Tensor, w: Weights) -> Tensor:
        q, k, v = (in_heads(projected(x, w[f"{name}_proj"]), depth) for name in "qkv")
        k, v = ops.split(text.remember(ops.concat([rotate(k), v], axis=-1)), 2)
        context = cached_attention(rotate(q), k, v, visible=text.visible)
        return projected(ops.reshape(context, ("n", -1)), w.o_proj)

    return layers(cfg, w, text, attend, lambda x, w, _: gated(cfg, x, w))


def layers(cfg: Config, w: Weights, text: Context, attend: Attend, mix: Mix) -> Tensor:
    """From ids to logits, with the two halves of each layer left to the caller."""
    text.max_length, eps = cfg.get("max_position_embeddings", 2048), cfg.get("rms_norm_eps", 1e-6)
    x = ops.get_rows(w.embed_tokens.weight, text.ids).named("embeddings")
    for number in range(cfg.num_hidden_layers):
        layer = w.layers[number]
        x += attend(rms_norm(x, layer.input_layernorm, eps), layer.self_attn)
        x += mix(rms_norm(x, layer.post_attention_layernorm, eps), layer.mlp, number)
        x.named("layer.#.output")
    tied = cfg.get("tie_word_embeddings", False) and "lm_head" not in w
    return linear(rms_norm(x, w.norm, eps), w.embed_tokens if tied else w.lm_head, bias=False)


def gated(cfg: Config, x: Tensor, w: Weights) -> Tensor:
    gate = activation(cfg, default="silu")(projected(x, w.gate_proj))
    return projected(gate * projected(x, w.up_proj), w.down_proj)


def projected(x: Tensor, w: Weights) -> Tensor:
    """These families differ in which products have biases."""
    return linear(x, w, bias="bias" in w)


def in_heads(x: Tensor, depth: int) -> Tensor:
    return ops.reshape(x, (x.shape[0], fixed(x.shape[1]) // depth, depth))
