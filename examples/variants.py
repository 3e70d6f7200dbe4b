"""BERT variants, each a few lines of public names. The compiler knows none of them.

python examples/variants.py rotary FOLDER     # Saves a checkpoint with random weights.
graphrt profile -m FOLDER --builder examples/variants.py
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import graphrt as rt
from graphrt import blocks, ops
from graphrt.blocks import layer_norm, linear


def attend(cfg, w, x, **options):
    q, k, v = (linear(x, w[name]) for name in "qkv")
    return linear(blocks.attention(q, k, v, cfg.heads, **options), w.out)


def feed_forward(w, x):
    return linear(ops.gelu(linear(x, w.up)), w.down)


def encoder(cfg, w, text, *, layers=None, norm=layer_norm, feed=feed_forward, **options):
    x = w.words[text.ids] + w.positions[text.positions]
    for layer in layers or w.layers:
        x = norm(x + attend(cfg, layer, x, **options), layer.norm1)
        x = norm(x + feed(layer, x), layer.norm2).named("layer.#.output")
    return x


@rt.architecture("plain")
def plain(cfg, w, text):
    return encoder(cfg, w, text)


@rt.architecture("pre_norm")
def pre_norm(cfg, w, text):
    x = w.words[text.ids] + w.positions[text.positions]
    for layer in w.layers:
        x += attend(cfg, layer, layer_norm(x, layer.norm1))
        x += feed_forward(layer, layer_norm(x, layer.norm2))
    return ops.norm(x)


@rt.architecture("rms_norm")
def rms_norm(cfg, w, text):
    return encoder(cfg, w, text, norm=blocks.rms_norm)


@rt.architecture("gated")
def gated(cfg, w, text):
    def swiglu(w, x):
        return linear(ops.silu(linear(x, w.gate)) * linear(x, w.up), w.down)

    return encoder(cfg, w, text, feed=swiglu)


@rt.architecture("rotary")
def rotary(cfg, w, text):
    return encoder(cfg, w, text, rotate=blocks.rotary)


@rt.architecture("rotary_interleaved")
def rotary_interleaved(cfg, w, text):
    return encoder(cfg, w, text, rotate=lambda x: blocks.rotary(x, interleaved=True))


@rt.architecture("alibi")
def alibi(cfg, w, text):
    return encoder(cfg, w, text, bias=blocks.alibi(cfg.heads))


@rt.architecture("relative_bias")
def relative_bias(cfg, w, text):
    learned = w.relative[blocks.buckets(blocks.distances())]  # [queries, keys, heads]
    return encoder(cfg, w, text, bias=ops.permute(learned, (2, 0, 1)))


@rt.architecture("sliding_window")
def sliding_window(cfg, w, text):
    return encoder(cfg, w, text, visible=abs(blocks.distances()) <= cfg.reach)


@rt.architecture("grouped_queries")
def grouped_queries(cfg, w, text):
    return encoder(cfg, w, text)  # Its k and v weights are narrower, and that is all it takes.


@rt.architecture("capped_scores")
def capped_scores(cfg, w, text):
    return encoder(cfg, w, text, cap=cfg.cap)


@rt.architecture("shared_layers")
def shared_layers(cfg, w, text):
    return encoder(cfg, w, text, layers=[w.layers[0]] * cfg.layers)


def save_random(folder, model_type, width=384, heads=12, layers=6, inner=None, **settings):
    """Save a checkpoint whose words are the numbers 0 to 999, and return its tensors."""
    inner, rng = inner or 4 * width, np.random.default_rng(0)
    shared = width // 3 if model_type == "grouped_queries" else width
    tensors = {"words": (1000, width), "positions": (1024, width), "relative": (32, heads)}
    tensors = {name: rng.standard_normal(shape) for name, shape in tensors.items()}
    shapes = {"q": (width, width), "k": (shared, width), "v": (shared, width)}
    shapes |= {"out": (width, width), "up": (inner, width), "down": (width, inner)}
    shapes |= {"gate": (inner, width)} if model_type == "gated" else {}
    for layer in range(layers):
        for name, (rows, columns) in shapes.items():
            tensors[f"layers.{layer}.{name}.weight"] = rng.normal(0, columns**-0.5, (rows, columns))
            tensors[f"layers.{layer}.{name}.bias"] = rng.normal(0, 0.1, rows)
        for name in ("norm1", "norm2"):
            tensors[f"layers.{layer}.{name}.weight"] = rng.normal(1, 0.1, width)
            tensors[f"layers.{layer}.{name}.bias"] = rng.normal(0, 0.1, width)
    tensors = {name: np.float32(tensor) for name, tensor in tensors.items()}

    folder = Path(folder)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": model_type, "heads": heads, "layers": layers, "reach": 64, "cap": 50}
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 1024}))
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(1000)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tensors


if __name__ == "__main__":
    save_random(folder=sys.argv[2], model_type=sys.argv[1])
