"""Measure how far each precision strays from transformers f32, and what that does to scores.

    python benchmarks/fidelity.py --data FOLDER

Error is 1 - cosine of the mean of the last layer's hidden states, pooled in float64.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import common as c
import numpy as np

MODELS = [c.MINILM, c.BERT, "FacebookAI/roberta-base", c.SST2]
TOKENS = 512


def sample(data: Path) -> list[str]:
    """200 sentences, 20 passages, and 40 sentences in German, Russian, Chinese and Japanese."""
    parts = [("stsb", "a", 200), ("passages", "text", 20), ("stsb-multi", "a", 40)]
    texts = []
    for name, key, count in parts:
        whole = c.column(data / f"{name}.jsonl", key)
        texts += [whole[i * len(whole) // count] for i in range(count)]
    return texts


def pooled(states: Iterable[np.ndarray]) -> np.ndarray:
    return np.stack([hidden.mean(0, dtype=np.float64) for hidden in states])


def reference(folder: Path, texts: list[str]) -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = (tokenizer(t, truncation=True, max_length=TOKENS, return_tensors="pt") for t in texts)
    with torch.inference_mode():
        return pooled(model(**x)[0][0].numpy() for x in inputs)


def measure(name: str, folder: Path, precision: str, data: Path, truth: np.ndarray) -> dict:
    from scipy.stats import spearmanr

    import graphrt as rt

    model = rt.load(folder, precision=precision, max_length=TOKENS)
    result: dict = c.stray(pooled(model.hidden_states(sample(data))), truth)
    if name == c.MINILM:
        a, b, scores = (c.column(data / "stsb.jsonl", key) for key in ("a", "b", "score"))
        cosines = (model.embed(a, normalize=True) * model.embed(b, normalize=True)).sum(1)
        result["score"] = f"STS-B Spearman {spearmanr(cosines, scores).statistic:.5f}"
    if name == c.SST2:
        texts, labels = (c.column(data / "sst2.jsonl", key) for key in ("text", "label"))
        guesses = [model.labels.index(r.label) for r in model.classify(texts)]
        result["score"] = f"SST-2 {np.equal(guesses, labels).sum()} of {len(labels)}"
    return result


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("--models", type=c.names, default=MODELS)
    parser.add_argument("--precisions", type=c.names, default=c.PRECISIONS)
    args = c.begin(parser)
    c.table(
        "1 - cosine against transformers f32, which scores 0.86716 on STS-B and 794 on SST-2",
        ["Model", "Precision", "Mean error", "Worst error", "Score"],
    )
    results: dict[str, dict] = {}
    for name in args.models:
        folder, short = c.checkpoint(name), name.split("/")[-1]
        truth = c.isolated(reference, folder, sample(args.data))
        for precision in args.precisions:
            call = (measure, name, folder, precision, args.data, truth)
            if r := c.attempt(f"{short} | {precision}", c.isolated, *call):
                results.setdefault(name, {})[precision] = r
                c.row(short, precision, f"{r['mean']:.1e}", f"{r['worst']:.1e}", r.get("score", ""))
    c.finish(args, results=results)


if __name__ == "__main__":
    main()
