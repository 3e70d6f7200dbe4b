"""ModernBERT: Warner et al., 2024. Pre-norm, rotary and gated; most layers see only a window."""

from functools import partial

from graphrt import ops
from graphrt.blocks import activation, attention, distances, layer_norm, linear, rotary
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.blocks.rope import rotary_base
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Sizes, Tokens, architecture
from graphrt.models.heads import word_logits
from graphrt.models.layout import ENCODER_HEADS, Layout

GLOBAL, LOCAL = "full_attention", "sliding_attention"
LAYOUT = Layout(
    "model",
    spares=(*ENCODER_HEADS, "head", "decoder"),
    sizes={
        "vocab_size": ("tok_embeddings.weight", 0),
        "hidden_size": ("mlp.Wo.weight", 0),
        "intermediate_size": ("mlp.Wo.weight", 1),
    },
)


@architecture("modernbert", layout=LAYOUT)
def modernbert(cfg: Config, w: Weights, text: Tokens) -> Tensor:
    text.max_length = cfg.get("max_position_embeddings", 8192)
    heads, act = cfg.get("num_attention_heads", 12), activation(cfg, "hidden_activation")
    biased, mlp_biased = cfg.get("attention_bias", False), cfg.get("mlp_bias", False)
    bases = {
        GLOBAL: rotary_base(cfg, cfg.get("global_rope_theta", 160000.0), GLOBAL),
        LOCAL: rotary_base(cfg, cfg.get("local_rope_theta", 10000.0), LOCAL),
    }
    near = abs(distances()) <= cfg.get("sliding_window", cfg.get("local_attention", 128) // 2)
    x = ops.get_rows(w.embeddings.tok_embeddings.weight, text.ids)
    x = _norm(cfg, x, w.embeddings.norm).named("embeddings")
    cfg.expect("head_dim", fixed(x.shape[-1]) // heads)
    for number, kind in enumerate(_layer_kinds(cfg)):
        layer = w.layers[number]
        y = _norm(cfg, x, layer.attn_norm) if number else x
        q, k, v = ops.split(linear(y, layer.attn.Wqkv, bias=biased), 3)
        rotate, visible = partial(rotary, base=bases[kind]), near if kind == LOCAL else None
        context = attention(q, k, v, heads, rotate=rotate, visible=visible)
        x = (x + linear(context, layer.attn.Wo, bias=biased)).named("layer.#.attended")
        y, gate = ops.split(linear(_norm(cfg, x, layer.mlp_norm), layer.mlp.Wi, bias=mlp_biased), 2)
        x = (x + linear(act(y) * gate, layer.mlp.Wo, bias=mlp_biased)).named("layer.#.output")
    return _norm(cfg, x, w.final_norm)


def _layer_kinds(cfg: Config) -> list[str]:
    depth, period = cfg.get("num_hidden_layers", 22), cfg.get("global_attn_every_n_layers", 3)
    kinds = cfg.get("layer_types", [LOCAL if n % period else GLOBAL for n in range(depth)])
    if len(kinds) != depth or not all(kind in (GLOBAL, LOCAL) for kind in kinds):
        raise cfg.settings.refusal("layer_types", f"{GLOBAL} or {LOCAL} for each layer")
    return kinds


def _norm(cfg: Config, x: Tensor, w: Weights) -> Tensor:
    return layer_norm(x, w, cfg.get("norm_eps", 1e-5), bias=cfg.get("norm_bias", False))


def _prepared(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    x = linear(x, w.head.dense, bias=cfg.get("classifier_bias", False))
    return _norm(cfg, activation(cfg, "classifier_activation")(x), w.head.norm)


@modernbert.head("answer")
@modernbert.head("tag")
def each_row(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(_prepared(cfg, w, x), w.classifier)


@modernbert.head("classify")
def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    first = cfg.settings.choice("classifier_pooling", ("cls", "mean"), "cls") == "cls"
    return each_row(cfg, w, x[:1] if first else ops.mean(x, axis=0, keepdims=True))


@modernbert.head("fill_mask")
def fill_mask(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    biased = w.decoder if cfg.get("decoder_bias", True) else None
    return word_logits(cfg, _prepared(cfg, w, x), w.decoder, w.embeddings.tok_embeddings, biased)


@modernbert.sizes
def sizes(cfg: Config) -> Sizes:
    words = (cfg.vocab_size, cfg.hidden_size)
    return {
        "tok_embeddings.weight": words,
        "Wqkv": 3 * cfg.hidden_size,
        "Wi": 2 * cfg.intermediate_size,
    }
