"""Time each variant in examples/variants.py against stock BERT of the same width, in GOP/s.

    python benchmarks/variants.py

Weights and ids are random. Operations are two per multiply-add of the products that the model
needs, so scores that a window hides do not count. Each round times stock BERT, then the variant.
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
from graphrt.graph.sizes import evaluate, product

EXAMPLES = runpy.run_path(str(Path(__file__).parent.parent / "examples/variants.py"))
VARIANTS = [
    "pre_norm", "rms_norm", "gated", "rotary", "rotary_interleaved", "alibi", "relative_bias",
    "sliding_window", "grouped_queries", "capped_scores", "shared_layers", "odd_width",
]  # fmt: skip
STOCK = {384: c.MINILM, 768: c.BERT}
REACH = 64
WORK = {"sentences": (8, 32), "passages": (100, 256)}  # Lengths in tokens.


def operations(graph: rt.Graph, length: int, reach: int | None = None) -> float:
    places = np.arange(length)
    visible = 1 if reach is None else (abs(places - places[:, None]) <= reach).mean()
    total = 0.0
    for node in graph.nodes():
        if node.op.name == "mul_mat":
            count = evaluate(product((2, *node.shape, node.inputs[0].shape[-1])), {"n": length})
            total += count * (visible if node.inputs[0].varies else 1)
    return total


def rates(model: rt.Model, work: dict[str, list], reach: int | None = None) -> dict:
    """For each workload, a function that runs it once and gives its GOP/s."""
    graph = model.graph.select("embed")
    program = rt.compile(graph, model.precision, samples=model.loader.samples)

    def timer(batch: list) -> object:
        count = sum(operations(graph, len(item["ids"]), reach) for item in batch)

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


def measure(variant: str, width: int, precision: str, stock: dict, work: dict) -> list[str]:
    odd = variant == "odd_width"  # 396 and 780: heads of 33 and 65, the worst for any vector size.
    with tempfile.TemporaryDirectory() as scratch:
        folder, kind = Path(scratch) / "model", "plain" if odd else variant
        EXAMPLES["save_random"](folder, kind, width + 12 * odd, layers=width // 64, reach=REACH)
        model = rt.load(folder, precision=precision)
        ours = rates(model, work, REACH if variant == "sliding_window" else None)
    rounds = [{name: (stock[name](), ours[name]()) for name in work} for _ in range(7)]
    return [f"{statistics.median(r[name][1] / r[name][0] for r in rounds):.2f}" for name in work]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=c.names, default=VARIANTS)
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
        for variant in args.only:
            shares = (measure(variant, width, p, stock[p], work) for p in args.precisions)
            c.row(variant, *(cell for cells in shares for cell in cells))


if __name__ == "__main__":
    main()
