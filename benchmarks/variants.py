"""Time each family, and each variant in examples/, against stock BERT of its width, in GOP/s.

    python benchmarks/variants.py

Ids are random. Operations are two per multiply-add of the products that the model
needs, so scores that a window hides do not count. The two are timed in turn, five times.
"""

from __future__ import annotations

import argparse
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import common as c
import numpy as np

import graphrt as rt
from graphrt.graph.interpreter import compute
from graphrt.graph.sizes import evaluate, product
from graphrt.passes.simplify import as_mask

EXAMPLES = runpy.run_path(str(Path(__file__).parent.parent / "examples/variants.py"))
VARIANTS = [
    "pre_norm", "rms_norm", "gated", "rotary", "rotary_interleaved", "alibi", "relative_bias",
    "sliding_window", "grouped_queries", "capped_scores", "shared_layers", "odd_width",
]  # fmt: skip
STOCK = {384: c.MINILM, 768: c.BERT}
FAMILIES = {  # Real checkpoints, or settings for random ones.
    "FacebookAI/xlm-roberta-base": None,
    "sentence-transformers/all-mpnet-base-v2": None,
    "albert/albert-base-v2": None,
    "answerdotai/ModernBERT-base": None,
    "electra": {"embedding_size": 768},
    "nomic_bert": {},
    "deberta-v2": {
        "relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False,
    },
}  # fmt: skip
WORK = {"sentences": (8, 32), "passages": (100, 256)}  # Lengths in tokens.


def operations(graph: rt.Graph, length: int) -> float:
    total = 0.0
    for node in (node for node in graph.nodes() if node.op.family == "product" and node.varies):
        w, x = node.inputs
        count = evaluate(product((2, *node.shape, w.shape[-1])), {"n": length})
        total += count
        if x.op.name == "soft_max" and (mask := as_mask(x.inputs[0])):
            ((_, visible),) = compute(mask[:1], {}, {"n": length})
            total -= 2 * count * (1 - visible.mean())  # From this product and from the scores.
    return total


def rates(model: rt.Model, work: dict[str, list]) -> dict:
    """For each workload, a function that runs it once and gives its GOP/s."""
    graph = model.graph.select("embed")
    program = rt.compile(graph, model.precision, samples=model.samples())

    def timer(batch: list) -> object:
        count = sum(operations(graph, len(item["ids"])) for item in batch)

        def run() -> float:
            start = time.perf_counter()
            program.run_batch(batch)
            return count / (time.perf_counter() - start) / 1e9

        run()
        return run

    return {name: timer(batch) for name, batch in work.items()}


def workload(tokens: int) -> dict[str, list]:
    rng = np.random.default_rng(0)
    return {
        name: [
            {"ids": rng.integers(1000, size=n, dtype=np.int32), "segments": np.zeros(n, np.int32)}
            for n in rng.integers(*span, size=2 * tokens // sum(span))
        ]
        for name, span in WORK.items()
    }


def save_variant(variant: str, width: int, folder: Path) -> Path:
    odd = variant == "odd_width"  # 396 and 780: heads of 33 and 65, the worst for any vector size.
    EXAMPLES["save_random"](
        folder, "plain" if odd else variant, width + 12 * odd, layers=width // 64
    )
    return folder


def save_family(model_type: str, folder: Path) -> Path:
    """Random weights at the size of the family's base model, with BERT's tokenizer."""
    import transformers as hf

    sizes = {"hidden_size": 768, "intermediate_size": 3072, "vocab_size": 30522}
    sizes |= {"num_hidden_layers": 12, "num_attention_heads": 12}
    config = hf.AutoConfig.for_model(model_type, **sizes, **FAMILIES[model_type])
    hf.AutoModel.from_config(config).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(c.BERT).save_pretrained(folder)
    return folder


def measure(name: str, width: int, stock: dict, work: dict) -> list[str]:
    cells = []
    with tempfile.TemporaryDirectory() as scratch:
        model = name
        if name in VARIANTS:
            model = save_variant(name, width, Path(scratch) / "model")
        elif FAMILIES[name] is not None:
            model = c.isolated(save_family, name, Path(scratch))
        for precision, theirs in stock.items():
            ours = rates(rt.load(model, precision=precision), work)
            for kind in work:
                cells.append(
                    f"{statistics.median(ours[kind]() / theirs[kind]() for _ in range(5)):.2f}"
                )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=c.names, default=[*VARIANTS, *FAMILIES])
    parser.add_argument("--widths", type=lambda s: [*map(int, c.names(s))], default=list(STOCK))
    parser.add_argument("--precisions", type=c.names, default=c.PRECISIONS)
    args = parser.parse_args()
    print(c.machine())
    for width in args.widths:
        work = workload(tokens=2400 if width == 384 else 1200)
        stock = {p: rates(rt.load(STOCK[width], precision=p), work) for p in args.precisions}
        columns = [(p, name) for p in args.precisions for name in work]
        c.table(f"Share of stock BERT's GOP/s, width {width}", ["", *map(", ".join, columns)])
        c.row("Stock BERT, GOP/s", *(f"{stock[p][name]():,.0f}" for p, name in columns))
        for name in args.only:
            if name in VARIANTS or width == 768:
                c.row(name.rpartition("/")[2], *measure(name, width, stock, work))


if __name__ == "__main__":
    main()
