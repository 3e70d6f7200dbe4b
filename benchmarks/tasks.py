"""Time classification with DistilBERT SST-2, and one 512-token input with the given model.

    python benchmarks/tasks.py google-bert/bert-base-uncased --data FOLDER

Tokenising is included. As in the race, a peer keeps its best batch size and thread layout.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import common as c
import numpy as np
from engines import label, layouts
from race import OURS

PEERS = ["onnxruntime-f32", "onnxruntime-int8", "openvino-f32", "openvino-bf16"]
CLASSIFIERS = ["pipeline-f32", *PEERS, *OURS]
EMBEDDERS = ["torch-f32", *PEERS, "openvino-w8+f32", "openvino-int8+bf16", *OURS]
TOKENS = 512


def classify(entrant: str, folder: Path, converted: Path, texts: list, labels: list) -> dict:
    best = 0.0
    for run in layouts(entrant, folder, converted, classifies=True):
        right = int(np.sum(run(texts) == labels))  # Also the warm-up.
        best = max(best, c.rate(run, texts))
    return {"sentences": best, "right": right}


def embed_one(entrant: str, folder: Path, converted: Path, text: str) -> dict:
    embed = next(layouts(entrant, folder, converted, max_tokens=TOKENS))  # One stream, all cores.
    return {"ms": c.latency(embed, [text] * 7), "vector": embed([text])}


def long_text(data: Path, converted: Path) -> str:
    """Running prose, cut where it fills the model's input."""
    from tokenizers import Tokenizer

    text = " ".join(c.column(data / "passages.jsonl", "text")[:20])
    tokenizer = Tokenizer.from_file(str(converted / "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    return text[: tokenizer.encode(text).offsets[TOKENS - 2][1]]


def classification(args: argparse.Namespace) -> dict:
    paths = c.checkpoint(c.SST2), c.converted(c.SST2, args.data)
    work = [c.column(args.data / "sst2.jsonl", key)[: args.sentences] for key in ("text", "label")]
    c.table(f"Classification, {c.SST2}", ["", "Sentences/s", f"Right, of {len(work[0])}"])
    results = {}
    for entrant in (e for e in CLASSIFIERS if e in args.only):
        if r := c.attempt(label(entrant), c.isolated, classify, entrant, *paths, *work):
            results[entrant] = r
            c.row(label(entrant), f"{r['sentences']:,.0f}", str(r["right"]))
    return results


def long_input(args: argparse.Namespace) -> dict:
    paths = c.checkpoint(args.model), c.converted(args.model, args.data)
    text = long_text(args.data, paths[1])
    c.table(f"One input of {TOKENS} tokens, {args.model}", ["", "ms", "Error"])
    results = {}
    for entrant in EMBEDDERS:
        call = (embed_one, entrant, *paths, text)
        if entrant == EMBEDDERS[0]:
            r = c.isolated(*call)
            truth = r["vector"]
        elif entrant not in args.only or not (r := c.attempt(label(entrant), c.isolated, *call)):
            continue
        error = c.stray(r["vector"], truth)["mean"]
        results[entrant] = {"ms": r["ms"], "error": error}
        c.row(label(entrant), f"{r['ms']:.1f}", f"{error:.1e}")
    return results


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name, for the long input")
    parser.add_argument("--only", type=c.names, default=CLASSIFIERS + EMBEDDERS)
    parser.add_argument("--sentences", type=int, default=200)
    args = c.begin(parser)
    c.finish(args, model=args.model, classify=classification(args), long=long_input(args))


if __name__ == "__main__":
    main()
