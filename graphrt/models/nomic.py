"""Nomic BERT: Nussbaum et al., 2024. Post-norm, rotary and gated.

Its configs have Nomic's own names for settings, or transformers', or both.
"""

from functools import partial

from graphrt import ops
from graphrt.blocks import activation, attention, layer_norm, linear, rotary
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.blocks.rope import rope_settings, rotary_base
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.layout import BERT_SIZES, Layout

_FIXED = {
    "activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0, "prenorm": False, "parallel_block": False, "use_rms_norm": False,
    "causal": False, "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False,
    "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
}  # fmt: skip
LAYOUT = Layout(
    "nomic_bert",
    sizes=BERT_SIZES | {"hidden_size": ("fc2.weight", 0), "intermediate_size": ("fc2.weight", 1)},
    has_own_code=True,
)


@architecture("nomic_bert", layout=LAYOUT)
def nomic_bert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    for key, value in _FIXED.items():
        cfg.require(key, value)
    text.max_length = max(cfg.get("max_position_embeddings", 0), cfg.get("n_positions", 0)) or 2048
    # Past the trained length, either of these would scale the angles by the text's length.
    if rope_settings(cfg)[1] == "dynamic":
        text.max_length = cfg.get("max_position_embeddings", 2048)
    elif "rotary_scaling_factor" in cfg:
        text.max_length = cfg.get("max_trained_positions", 2048)
    eps = cfg.get("layer_norm_eps", cfg.get("layer_norm_epsilon", 1e-12))
    heads = cfg.get("num_attention_heads", cfg.get("n_head", 12))
    base = rotary_base(cfg, cfg.get("rotary_emb_base", 1000.0))
    rotate = partial(rotary, base=base, interleaved=cfg.get("rotary_emb_interleaved", False))
    project, act = partial(linear, bias=False), activation(cfg, default="silu")

    x = ops.get_rows(w.embeddings.word_embeddings.weight, text.ids)
    x += ops.get_rows(w.embeddings.token_type_embeddings.weight, text.segments)
    x = layer_norm(x, w.emb_ln, eps).named("embeddings")
    cfg.expect("head_dim", fixed(x.shape[-1]) // heads)
    for number in range(cfg.get("num_hidden_layers", cfg.get("n_layer", 12))):
        layer = w.encoder.layers[number]
        q, k, v = ops.split(project(x, layer.attn.Wqkv), 3)
        x += project(attention(q, k, v, heads, rotate=rotate), layer.attn.out_proj)
        x = layer_norm(x, layer.norm1, eps).named("layer.#.attended")
        x += project(project(x, layer.mlp.fc11) * act(project(x, layer.mlp.fc12)), layer.mlp.fc2)
        x = layer_norm(x, layer.norm2, eps).named("layer.#.output")
    return x


@nomic_bert.sizes
def sizes(cfg: Config) -> Sizes:
    return {"Wqkv": 3 * cfg.hidden_size} | dict.fromkeys(["fc11", "fc12"], cfg.intermediate_size)
