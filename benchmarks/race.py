"""Time graphrt and its peers on the same texts, and say how far each strays from PyTorch f32.

    python benchmarks/race.py sentence-transformers/all-MiniLM-L6-v2 --data FOLDER

Each entrant runs in a process of its own. A peer tries each batch size and thread layout and
keeps its best; graphrt gets no such tuning.
"""

from __future__ import annotations

from pathlib import Path

import common as c
import numpy as np
from engines import label, layouts

REFERENCE = "torch-f32"
PEERS = [
    "torch-f32", "torch-bf16", "onnxruntime-f32", "onnxruntime-int8", "openvino-f32",
    "openvino-bf16", "openvino-int8+bf16", "openvino-w8+f32", "openvino-w8+bf16",
    "ctranslate2-f32", "ctranslate2-int8", "llamacpp-f16", "llamacpp-bf16", "llamacpp-q8_0",
    "llamacpp-q4_0",
]  # fmt: skip
OURS = ["graphrt-f32", "graphrt-default", "graphrt-int8"]
EXACT = 1e-10  # Smaller errors are f32 rounding, and count as equal.


def enter(entrant: str, folder: Path, converted: Path, work: c.Work) -> dict:
    result: dict = {"sentences": 0.0, "passages": 0.0}
    for embed in layouts(entrant, folder, converted):
        vectors = [embed(work["sentences"]), embed(work["passages"])]  # Also the warm-up.
        for name in ("sentences", "passages"):
            result[name] = max(result[name], c.rate(embed, work[name]))
        if "query_ms" not in result:
            result["query_ms"] = c.latency(embed, work["queries"])
            result["vectors"] = np.concatenate(vectors)
    return result


def speeds(result: dict) -> tuple[float, float, float]:
    return result["sentences"], result["passages"], 1 / result["query_ms"]


def ratios(results: dict[str, dict]) -> None:
    peers = {name: result for name, result in results.items() if name not in OURS}
    c.table("Times as fast as a peer", ["", "Against", "Sentences", "Passages", "One query"])
    for ours in filter(results.__contains__, OURS):
        error = max(results[ours]["mean"], EXACT)
        fields = {
            "fastest at least as faithful": [p for p in peers if peers[p]["mean"] <= error],
            "fastest under 1e-3": [p for p in peers if peers[p]["mean"] < 1e-3],
            "fastest of any fidelity": list(peers),
            "OpenVINO bf16": [p for p in peers if p == "openvino-bf16"],
        }
        for title, field in fields.items():
            if field:
                cells = []
                for i, speed in enumerate(speeds(results[ours])):
                    best, peer = max((speeds(peers[p])[i], label(p)) for p in field)
                    cells.append(f"{speed / best:.2f}" + ("" if peer == title else f" ({peer})"))
                c.row(label(ours), title, *cells)


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--only", type=c.names, default=PEERS + OURS, help=",".join(PEERS + OURS))
    parser.add_argument("--sentences", type=int, default=400)
    parser.add_argument("--passages", type=int, default=40)
    args = c.begin(parser)
    folder, converted = c.checkpoint(args.model), c.converted(args.model, args.data)
    work = c.workload(args.data, args.sentences, args.passages)
    work["queries"] = c.column(args.data / "squad.jsonl", "question")[::9][:60]

    c.table(args.model, ["", "Sentences/s", "Passages/s", "Query, ms", "Mean error", "Worst error"])
    results: dict[str, dict] = {}
    for entrant in dict.fromkeys([REFERENCE, *args.only]):
        call = (enter, entrant, folder, converted, work)
        if entrant == REFERENCE:
            r = c.isolated(*call)
            truth = r["vectors"]
        elif not (r := c.attempt(label(entrant), c.isolated, *call)):
            continue
        r |= c.stray(r.pop("vectors"), truth)
        results[entrant] = r
        c.row(
            label(entrant), f"{r['sentences']:,.0f}", f"{r['passages']:.1f}",
            f"{r['query_ms']:.2f}", f"{r['mean']:.1e}", f"{r['worst']:.1e}",
        )  # fmt: skip
    ratios(results)
    c.finish(args, model=args.model, results=results)


if __name__ == "__main__":
    main()
