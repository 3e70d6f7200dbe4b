"""Each engine, set up at its best, turns texts into mean-pooled unit vectors or label numbers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np

Rows = list[list[int]]
Embed = Callable[[list[str]], np.ndarray]
Forward = Callable[[np.ndarray, np.ndarray], np.ndarray]  # ids, mask -> hidden states or logits
MAX_TOKENS = 256
BUDGETS = (256, 1024)
NAMES = {
    "torch": "PyTorch",
    "pipeline": "transformers pipeline",
    "st": "sentence-transformers",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ctranslate2": "CTranslate2",
    "llamacpp": "llama.cpp",
    "exported": "graphrt's C executable,",
}


@dataclass(frozen=True)
class Setup:
    folder: Path  # The Hugging Face checkpoint.
    converted: Path | None  # What convert.py made of it, for peers.
    precision: str
    streams: int = 1  # Batches in flight; each gets cores // streams threads.
    budget: int = BUDGETS[0]  # Padded tokens per batch.
    max_tokens: int = MAX_TOKENS
    classifies: bool = False

    @property
    def threads(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.streams)


def batches(lengths: list[int], budget: int) -> Iterator[list[int]]:
    """Group indices of similar length, so that little is padded."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while order:
        count = max(1, budget // lengths[order[0]])
        yield order[:count]
        order = order[count:]


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def batched(s: Setup, pooled: Callable[[Rows], np.ndarray]) -> Embed:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(s.converted / "tokenizer.json"))
    tokenizer.enable_truncation(s.max_tokens)
    finish = (lambda logits: logits.argmax(-1)) if s.classifies else unit
    each = ThreadPoolExecutor(s.streams).map if s.streams > 1 else map

    def embed(texts: list[str]) -> np.ndarray:
        if len(texts) == 1:
            return finish(pooled([tokenizer.encode(texts[0]).ids]))
        rows = [e.ids for e in tokenizer.encode_batch_fast(texts)]
        groups = list(batches([len(r) for r in rows], s.budget))
        vectors = np.concatenate(list(each(pooled, ([rows[i] for i in g] for g in groups))))
        return finish(vectors[np.argsort(np.concatenate(groups))])

    return embed


def padded(s: Setup, forward: Forward) -> Embed:
    def pooled(rows: Rows) -> np.ndarray:
        ids = np.zeros((len(rows), len(rows[0])), np.int64)
        mask = np.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)], mask[i, : len(row)] = row, 1
        out = forward(ids, mask)
        return out if s.classifies else (mask[:, None, :].astype(np.float32) @ out)[:, 0]

    return batched(s, pooled)


def torch(s: Setup) -> Embed:
    import torch as t
    from transformers import AutoModel

    t.set_num_threads(s.threads)
    dtype = {"f32": t.float32, "bf16": t.bfloat16}[s.precision]
    model = AutoModel.from_pretrained(s.folder, dtype=dtype).eval()

    def forward(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        with t.inference_mode():
            return model(t.from_numpy(ids), t.from_numpy(mask))[0].float().numpy()

    return padded(s, forward)


def pipeline(s: Setup) -> Embed:
    """The transformers classification pipeline, given texts in order of length."""
    import torch as t
    import transformers

    t.set_num_threads(s.threads)
    pipe = transformers.pipeline(
        "text-classification", str(s.folder), device="cpu", dtype=t.float32
    )

    def classify(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        results = pipe([texts[i] for i in order], batch_size=s.budget // 32)
        return np.array([pipe.model.config.label2id[r["label"]] for r in results])[order.argsort()]

    return classify


def onnxruntime(s: Setup) -> Embed:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = s.threads
    session = ort.InferenceSession(s.converted / f"fused-{s.precision}.onnx", options)
    return padded(s, lambda ids, mask: session.run(None, {"ids": ids, "mask": mask})[0])


def openvino(s: Setup) -> Embed:
    import openvino as ov

    # "int8+bf16": calibrated int8 products, bf16 between them. "w8": int8 weights, with
    # activations quantised in groups of 32 as it runs.
    weights, _, rest = s.precision.partition("+")
    config = {"INFERENCE_PRECISION_HINT": rest or weights, "NUM_STREAMS": str(s.streams)}
    if weights == "w8":
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "32"
    name = f"ov-{weights if rest else 'f32'}.xml"
    model = ov.Core().compile_model(s.converted / name, "CPU", config)
    idle: SimpleQueue = SimpleQueue()
    for _ in range(s.streams):
        idle.put(model.create_infer_request())

    def forward(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        request = idle.get()
        hidden = request.infer([ids, mask], share_inputs=True)[0]
        idle.put(request)
        return hidden

    return padded(s, forward)


def ctranslate2(s: Setup) -> Embed:
    import ctranslate2 as ct2

    kind = {"f32": "float32", "int8": "int8"}[s.precision]
    encoder = ct2.Encoder(
        str(s.converted / "ct2"),
        compute_type=kind,
        inter_threads=s.streams,
        intra_threads=s.threads,
    )

    def forward(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = [row[:n].tolist() for row, n in zip(ids, mask.sum(1), strict=True)]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return padded(s, forward)


def llamacpp(s: Setup) -> Embed:
    import llama_cpp as lc

    lc.llama_backend_init()
    path = str(s.converted / f"{s.precision}.gguf").encode()
    model = lc.llama_model_load_from_file(path, lc.llama_model_default_params())
    size, width = max(s.budget, s.max_tokens), lc.llama_model_n_embd(model)
    p = lc.llama_context_default_params()
    p.n_ctx = p.n_batch = p.n_ubatch = size
    p.n_threads = p.n_threads_batch = s.threads
    p.embeddings, p.pooling_type, p.n_seq_max, p.kv_unified = True, 1, 128, True
    idle: SimpleQueue = SimpleQueue()
    for _ in range(s.streams):
        idle.put((lc.llama_init_from_model(model, p), lc.llama_batch_init(size, 0, 1)))

    def pooled(rows: Rows) -> np.ndarray:
        context, batch = held = idle.get()
        slots = (
            (r, position, token) for r, row in enumerate(rows) for position, token in enumerate(row)
        )
        for n, (r, position, token) in enumerate(slots):
            batch.token[n], batch.pos[n], batch.logits[n] = token, position, 1
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, r
        batch.n_tokens = n + 1
        if lc.llama_encode(context, batch):
            raise RuntimeError("llama_encode failed")
        out = np.array([lc.llama_get_embeddings_seq(context, r)[:width] for r in range(len(rows))])
        idle.put(held)
        return out

    return batched(s, pooled)


def graphrt(s: Setup) -> Embed:
    """Run as a user would: its own threads, batching and tokeniser."""
    import graphrt as rt

    chosen = {} if s.precision == "default" else {"precision": s.precision}
    model = rt.load(s.folder, max_length=s.max_tokens, **chosen)
    if s.classifies:
        return lambda texts: np.array([model.labels.index(r.label) for r in model.classify(texts)])
    return lambda texts: model.embed(texts, pooling="mean", normalize=True)


ENGINES = {
    f.__name__: f for f in (torch, pipeline, onnxruntime, openvino, ctranslate2, llamacpp, graphrt)
}


def layouts(entrant: str, folder: Path, converted: Path, **task: int) -> Iterator[Embed]:
    """An entrant such as "openvino-bf16", in each thread layout and batch size that it may try."""
    engine, precision = entrant.split("-")
    for streams in (1,) if engine in ("graphrt", "pipeline") else (1, 2):
        for budget in BUDGETS[:1] if engine == "graphrt" else BUDGETS:
            yield ENGINES[engine](Setup(folder, converted, precision, streams, budget, **task))


def label(entrant: str) -> str:
    engine, _, precision = entrant.partition("-")
    return f"{NAMES.get(engine, engine)} {precision}"
