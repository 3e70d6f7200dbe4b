"""DeepSeek V2 and V3 (DeepSeek-AI, 2024): latent attention, and a mixture of experts."""

import math
from collections.abc import Callable
from functools import partial

from graphrt import ops
from graphrt.blocks import activation, cached_attention, linear, ranks, rms_norm, rope, top_k
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.blocks.rope import yarn_sharpening
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import architecture
from graphrt.models.context import Context
from graphrt.models.layout import Layout
from graphrt.models.llama import SIZES, gated, in_heads, layers

_LATENT_EPS = 1e-6  # Whatever the config gives the other norms.


def _multi_token_layers(cfg: Config) -> list[str]:
    """V3's predictor of a second token follows its last layer. It only speeds up decoding."""
    usual = cfg.get("num_mtp_layers", int(cfg.model_type == "deepseek_v3"))
    return [f"layers.{cfg.num_hidden_layers}"] if cfg.get("num_nextn_predict_layers", usual) else []


LAYOUT = Layout(
    "model",
    spares=(),
    declared_spares=_multi_token_layers,
    sizes=SIZES
    | {
        "q_lora_rank": ("q_a_proj.weight", 0),
        "n_routed_experts": ("mlp.gate.weight", 0),
        "moe_intermediate_size": ("experts.0.up_proj.weight", 0),
    },
    aliases=dict.fromkeys(["num_experts", "num_local_experts"], "n_routed_experts"),
    causal=True,
    has_own_code=True,
)


@architecture("deepseek_v2", "deepseek_v3", decoder=True, layout=LAYOUT)
def deepseek(cfg: Config, w: Weights, text: Context) -> Tensor:
    cfg.require("moe_layer_freq", 1)
    cfg.require("sliding_window", None)
    third = cfg.model_type == "deepseek_v3"
    interleaved = not third or cfg.get("rope_interleave", True)
    rotate = rope(cfg, text.positions, cfg.qk_rope_head_dim, interleaved=interleaved)

    def mix(x: Tensor, w: Weights, number: int) -> Tensor:
        dense = (
            number < cfg.get("first_k_dense_replace", 3 * third) or "n_routed_experts" not in cfg
        )
        return gated(cfg, x, w) if dense else _experts(cfg, x, w)

    return layers(cfg, w, text, lambda x, w: _latent_attention(cfg, x, w, text, rotate), mix)


def _latent_attention(
    cfg: Config, x: Tensor, w: Weights, text: Context, rotate: Callable[[Tensor], Tensor]
) -> Tensor:
    """Keys and values are never expanded: queries go into the latent space, and results leave."""
    plain, rank = cfg.qk_nope_head_dim, cfg.kv_lora_rank
    depth, heads = plain + cfg.qk_rope_head_dim, cfg.num_attention_heads
    project = partial(linear, bias=cfg.get("attention_bias", False))
    if "q_a_proj" in w:
        q = rms_norm(project(x, w.q_a_proj), w.q_a_layernorm, _LATENT_EPS)
        q = linear(q, w.q_b_proj, bias=False)
    else:
        q = linear(x, w.q_proj, bias=False)
    q, compressed = in_heads(q, depth), project(x, w.kv_a_proj_with_mqa)[:, None]
    latent = rms_norm(compressed[..., :rank], w.kv_a_layernorm, _LATENT_EPS)
    cache = text.remember(ops.concat([latent, rotate(compressed[..., rank:])], axis=-1))

    if "kv_b_proj" in w:
        expansion = ops.reshape(w.kv_b_proj.weight, (heads, -1, rank))
        inward, outward = ops.permute(expansion[:, :plain], (0, 2, 1)), expansion[:, plain:]
    else:  # As GGUF files have it.
        inward, outward = w.k_b_proj.weight, w.v_b_proj.weight
    cfg.expect("v_head_dim", outward.shape[1])
    own = ops.broadcast_to(ops.arange(heads), q.shape[:2])
    q = ops.concat([ops.mul_mat_id(inward, q[..., :plain], own), rotate(q[..., plain:])], axis=-1)
    scale = yarn_sharpening(cfg) / math.sqrt(depth)
    context = cached_attention(q, cache, cache[..., :rank], scale=scale, visible=text.visible)
    return project(ops.reshape(ops.mul_mat_id(outward, context, own), ("n", -1)), w.o_proj)


def _experts(cfg: Config, x: Tensor, w: Weights) -> Tensor:
    # A rounding error here would send a token to another expert, so it stays in f32.
    choices, shares = _routed(cfg, ops.mul_mat(ops.in_place(w.gate.weight), x), w.gate)

    def through(name: str, rows: Tensor) -> Tensor:
        if "0" in w.experts:
            matrices = [w.experts[number][name].weight for number in range(cfg.n_routed_experts)]
            return ops.mul_mat_id(matrices, rows, choices)
        return ops.mul_mat_id(w.experts.tensor(name), rows, choices)

    if "gate_up_proj" in w.experts:
        gate, up = ops.split(through("gate_up_proj", x[:, None]), 2)
    else:
        gate, up = through("gate_proj", x[:, None]), through("up_proj", x[:, None])
    results = through("down_proj", activation(cfg, default="silu")(gate) * up)
    total = ops.sum(results * shares[..., None], axis=1)
    return total + gated(cfg, x, w.shared_experts) if cfg.get("n_shared_experts", 1) else total


def _routed(cfg: Config, logits: Tensor, w: Weights) -> tuple[Tensor, Tensor]:
    """Each token's experts, and the share of each in its result."""
    third = cfg.model_type == "deepseek_v3"
    cfg.require("scoring_func", "sigmoid" if third else "softmax")
    if not third:
        cfg.require("norm_topk_prob", False)  # DeepSeek's code and transformers disagree on it.
    methods = ("noaux_tc",) if third else ("greedy", "group_limited_greedy")
    scores = ops.sigmoid(logits) if third else ops.soft_max(logits)
    merits = scores + w.tensor("e_score_correction_bias") if third else scores  # Only to choose by.
    if cfg.settings.choice("topk_method", methods, methods[0]) != "greedy":
        groups = ops.reshape(merits, ("n", cfg.n_group, -1))
        best = ops.sum(ops.where(ranks(groups) < (2 if third else 1), groups, 0.0), axis=-1)
        kept = (ranks(best) < cfg.topk_group)[..., None]
        merits = ops.reshape(ops.where(kept, groups, -math.inf), merits.shape)
    choices = top_k(merits, cfg.num_experts_per_tok)
    shares = ops.gather(scores, choices)
    if third and cfg.get("norm_topk_prob", True):
        shares /= ops.sum(shares, axis=-1, keepdims=True) + 1e-20
    return choices, shares * cfg.get("routed_scaling_factor", 2.5 if third else 1.0)
