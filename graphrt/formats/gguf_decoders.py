"""The decoders' names and keys in GGUF."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from graphrt.formats.generation import USUAL_TOP_K, GenerationSettings
from graphrt.formats.gguf_keys import Family, Keys
from graphrt.formats.settings import Settings

# Config keys of our own, for what a GGUF Llama may have and one of transformers' may not.
INTERLEAVED, QKV_BIAS = "gguf_rope_interleaved", "gguf_qkv_bias"
_NAMES = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_DEEPSEEK_LAYER = _LAYER | {
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b": "mlp.gate.e_score_correction_bias=",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj=" for x in ("gate", "up", "down", "gate_up")},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
}
_GROUPS = {160: (8, 3), 256: (8, 4)}  # Of V2 and V3, by their experts. Older files do not say.
# llama.cpp stops at the tokens that have these roles, and at these by their text.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TEXTS = frozenset([
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "</s>",
    "<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
])  # fmt: skip


def generation(keys: Settings) -> GenerationSettings:
    tokens = keys.series("tokenizer.ggml.tokens", str)
    named = {text: number for number, text in enumerate(tokens) if text in _END_TEXTS}
    if {"<|call|>", "<|calls|>"} & set(named) and {"<|return|>", "<|flush|>"} & set(named):
        named.pop("<|end|>", None)  # There it ends one part of a reply.
    ends = [keys.get(f"tokenizer.ggml.{role}_token_id", int, None) for role in _END_ROLES]
    ends += named.values()
    samples = "general.sampling.temp" in keys.values  # The converter drops do_sample.
    return GenerationSettings(
        tuple(sorted({end for end in ends if end is not None})),
        do_sample=samples,
        temperature=keys.real("general.sampling.temp", 1.0),
        top_p=keys.real("general.sampling.top_p", 1.0),
        top_k=keys.get("general.sampling.top_k", int, USUAL_TOP_K * samples),
        repetition_penalty=keys.real("general.sampling.penalty_repeat", 1.0),
        chat_template=keys.get("tokenizer.chat_template", str, None),
        others={
            name: value
            for name in ("min_p", "mirostat", "xtc_probability")
            if (value := keys.values.get(f"general.sampling.{name}"))
        },
    )


def _decoder(keys: Keys, tensors: Collection[str]) -> dict[str, Any]:
    keys.require("attention.causal", True)
    kind, factor = keys.stretching()
    strength = keys.get("rope.scaling.yarn_log_multiplier", 0.0) * 10
    stretch = {
        "rope_type": kind,
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "factor": factor,
        "truncate": keys.get("rope.scaling.yarn_truncate", True),
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", 0),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor", 0.0) or None,
        "mscale": strength,
        "mscale_all_dim": strength,
    }
    return {
        "num_hidden_layers": keys.need("block_count"),
        "hidden_size": keys.need("embedding_length"),
        "num_attention_heads": keys.need("attention.head_count"),
        "max_position_embeddings": keys.need("context_length"),
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", float),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": stretch,
    }


def _llama(keys: Keys, tensors: Collection[str]) -> Family:
    config = _decoder(keys, tensors)
    depth = keys.get(
        "attention.key_length", config["hidden_size"] // max(config["num_attention_heads"], 1)
    )
    keys.require("rope.dimension_count", depth)
    # The converter reorders Llama's queries and keys so that neighbours turn together.
    config |= {
        "model_type": keys.prefix,
        "head_dim": depth,
        INTERLEAVED: keys.prefix == "llama",
        QKV_BIAS: "blk.0.attn_q.bias" in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    return Family(config, _NAMES | {"rope_freqs": "rope_freqs"}, "layers", _LAYER)


def _deepseek(keys: Keys, tensors: Collection[str]) -> Family:
    third, experts = keys.get("expert_gating_func", 1) == 2, keys.get("expert_count", 0)
    if keys.get("expert_weights_norm", False) and not third:
        raise keys.settings.refusal(f"{keys.prefix}.expert_weights_norm", "false, with softmax")
    keys.require("attention.temperature_scale", 0.0)
    groups, kept = _GROUPS.get(experts, (1, 1))
    turning = keys.need("rope.dimension_count")
    depth = keys.get("attention.key_length_mla", 0) or keys.need("attention.key_length")
    config: dict[str, Any] = _decoder(keys, tensors) | {
        "model_type": "deepseek_v3" if third else "deepseek_v2",
        "qk_rope_head_dim": turning,
        "qk_nope_head_dim": depth - turning,
        "kv_lora_rank": keys.need("attention.kv_lora_rank"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": experts or None,
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "n_group": keys.get("expert_group_count", 0) or groups,
        "topk_group": keys.get("expert_group_used_count", 0) or kept,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 0.0) or 1.0,
    }
    if not third and config["topk_group"] < config["n_group"]:
        config["topk_method"] = "group_limited_greedy"
    return Family(config, _NAMES, "layers", _DEEPSEEK_LAYER)


FAMILIES = {"llama": _llama, "qwen2": _llama, "deepseek2": _deepseek}
