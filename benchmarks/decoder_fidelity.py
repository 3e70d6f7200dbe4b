"""Decoders beside transformers in f32, and their small weight types beside llama.cpp's.

python benchmarks/decoder_fidelity.py --data FOLDER
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from pathlib import Path

import common as c
import gguf
import llama_cpp as lc
import numpy as np
import torch
import transformers as tf
from decoders import SMOL, THREADS
from llama_files import lite_file

import graphrt as rt
from graphrt.graph.encodings import ENCODINGS
from graphrt.shipping.quantiser import Quantiser
from graphrt.tasks.generation.passkey import puzzle

T5, CONTEXT = "google/flan-t5-small", 256
Rows = Iterator[tuple[str, object, object]]


def smol(text: str) -> Rows:
    model, reference = rt.load(SMOL), tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer(text).input_ids[: 4 * CONTEXT]

    def perplexity(tokens: list[int]) -> float:
        return reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.exp().item()

    yield f"SmolLM2, perplexity of {len(ids)} tokens", model.perplexity(ids), perplexity(ids)
    windows = [perplexity(ids[n : n + CONTEXT]) for n in range(0, len(ids), CONTEXT)]
    yield (
        f"The same in a context of {CONTEXT}: with sinks, beside whole windows",
        rt.load(SMOL, max_length=CONTEXT).perplexity(ids, sinks=True),
        np.exp(np.log(windows).mean()),
    )
    ours, theirs = "", ""
    for seed, lines in enumerate([5, 10, 20, 30, 40, 60]):
        key, _, prompt = puzzle(lines, None, seed)
        given = tokenizer(prompt, return_tensors="pt")
        said = tokenizer.decode(reference.generate(**given, max_new_tokens=8)[0, -8:])
        ours += "ny"[str(key) in model.generate(prompt, max_tokens=8)]
        theirs += "ny"[str(key) in said]
    yield "Pass keys found among 5 to 60 lines", ours, theirs


def t5(text: str) -> Rows:
    reference = tf.AutoModelForSeq2SeqLM.from_pretrained(T5)
    ids = tf.AutoTokenizer.from_pretrained(T5)(text[:1500]).input_ids
    source, target = ids[:200], ids[200:]
    loss = reference(torch.tensor([source]), labels=torch.tensor([target])).loss
    yield "flan-t5-small, perplexity", rt.load(T5).perplexity(target, source), loss.exp().item()


def quantisers() -> Rows:
    """Both are given the same real matrices, and no importance."""
    weights = tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").state_dict()
    rows = np.concatenate([x for name, x in weights.items() if "down_proj" in name][::5])
    theirs = lc.llama_cpp._lib.ggml_quantize_chunk
    sizes = [ctypes.c_int64(size) for size in (0, *rows.shape)]
    for name in ("q2_k", "q3_k"):
        kind = gguf.GGMLQuantizationType[name.upper()]
        ours = Quantiser(ENCODINGS[name], THREADS).encode(rows, np.ones(1, np.float32))
        peer = np.zeros_like(ours)
        theirs(int(kind), *(ctypes.c_void_p(x.ctypes.data) for x in (rows, peer)), *sizes, None)
        errors = [np.linalg.norm(gguf.dequantize(x, kind) - rows) for x in (ours, peer)]
        yield f"{name} error, beside llama.cpp's", *(x / np.linalg.norm(rows) for x in errors)


def lite_shape(path: Path) -> Rows:
    ids = np.random.default_rng(0).integers(0, 102400, 24).tolist()
    peer = lc.Llama(str(path), logits_all=True, n_ctx=64, verbose=False)
    peer.eval(ids)
    ours = rt.load(path).logits(ids)
    gaps = np.abs(ours - peer.scores[: len(ids)]).max(-1) / np.ptp(ours)
    yield "V2-Lite's shape in f16: median gap to llama.cpp's logits", np.median(gaps), ""


def main() -> None:
    args = c.begin(c.options(__doc__))
    text = (args.data / "wikitext2.txt").read_text("utf-8")[20_000:28_000]
    torch.set_grad_enabled(False)
    c.table("Default precision", ["Measure", "graphrt", "Reference"])
    for rows in (smol(text), t5(text), quantisers(), lite_shape(lite_file("f16"))):
        for name, *figures in rows:
            c.row(name, *(x if isinstance(x, str) else f"{x:.5g}" for x in figures))


if __name__ == "__main__":
    main()
