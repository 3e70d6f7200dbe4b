"""GGUF files as llama.cpp's own converter and quantiser make them."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

import common as c
import numpy as np

FOLDER = Path.home() / ".cache/graphrt-race/gguf"


def gguf_file(folder: Path, kind: str, source: Path) -> Path:
    """Of a hub model's snapshot, made on first use. Its tokenizer.json is put beside it."""
    path = FOLDER / folder.parent.parent.name / f"{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "f16":
        command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", path]
        subprocess.run([*command, "--outtype", "f16"], check=True, capture_output=True)
        c.isolated(_copy_tokenizer, folder, path.parent)
    else:
        c.isolated(quantise, gguf_file(folder, "f16", source), path, kind)
    return path


def lite_file(kind: str) -> Path:
    """Random weights in the widths of DeepSeek V2-Lite: its dense layer, and three of experts."""
    path = FOLDER / "v2-lite-shape" / f"{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        c.isolated(_write_lite, path) if kind == "f16" else c.isolated(
            quantise, lite_file("f16"), path, kind
        )
    return path


def _write_lite(path: Path) -> None:
    import gguf

    width, words, depth = 2048, 102400, 4
    writer, random = (
        gguf.GGUFWriter(path, "deepseek2", use_temp_file=True),
        np.random.default_rng(0),
    )
    keys = {
        "block_count": depth, "context_length": 163840, "embedding_length": width,
        "vocab_size": words, "attention.q_lora_rank": 0,
        "feed_forward_length": 10944, "attention.head_count": 16, "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6, "attention.kv_lora_rank": 512,
        "attention.key_length": 576, "attention.value_length": 512, "attention.key_length_mla": 192,
        "attention.value_length_mla": 128, "leading_dense_block_count": 1, "expert_count": 64,
        "expert_used_count": 6, "expert_shared_count": 2, "expert_feed_forward_length": 1408,
        "expert_weights_scale": 1.0, "expert_gating_func": 1, "rope.dimension_count": 64,
        "rope.freq_base": 10000.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0,
        "rope.scaling.original_context_length": 4096, "rope.scaling.yarn_log_multiplier": 0.0707,
    }  # fmt: skip
    for key, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[type(value)](f"deepseek2.{key}", value)
    writer.add_tokenizer_model("none")
    pool = random.standard_normal(2**24 + 1, np.float32)  # Its length is odd, so no rows repeat.

    def tensor(name: str, *shape: int) -> None:
        numbers = np.roll(pool, random.integers(len(pool)))[: np.prod(shape)] * shape[-1] ** -0.5
        exact = len(shape) == 1 or "inp" in name
        numbers = (numbers + (len(shape) == 1)).astype("f4" if exact else "f2")
        writer.add_tensor(f"{name}.weight", np.resize(numbers, shape))

    for name, *shape in [
        ("token_embd", words, width),
        ("output", words, width),
        ("output_norm", width),
    ]:
        tensor(name, *shape)
    for layer in range(depth):
        shapes = {
            "attn_norm": [width], "ffn_norm": [width], "attn_q": [16 * 192, width],
            "attn_kv_a_mqa": [576, width], "attn_kv_a_norm": [512], "attn_k_b": [16, 512, 128],
            "attn_v_b": [16, 128, 512], "attn_output": [width, width],
        }  # fmt: skip
        mixes = {"_exps": [64, 1408], "_shexp": [2816]} if layer else {"": [10944]}
        for suffix, (*stack, inner) in mixes.items():
            shapes |= {f"ffn_{name}{suffix}": [*stack, inner, width] for name in ("gate", "up")}
            shapes[f"ffn_down{suffix}"] = [*stack, width, inner]
        for name, shape in (shapes | ({"ffn_gate_inp": [64, width]} if layer else {})).items():
            tensor(f"blk.{layer}.{name}", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def quantise(source: Path, path: Path, kind: str) -> None:
    import llama_cpp as lc

    options = lc.llama_model_quantize_default_params()
    options.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if lc.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not make {path}")


def _copy_tokenizer(folder: Path, out: Path) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.save(str(out / "tokenizer.json"))
