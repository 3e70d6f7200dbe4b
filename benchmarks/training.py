"""Fine-tuning MiniLM on SST-2, and pre-training a 4-layer BERT on WikiText-2, beside PyTorch.

    python benchmarks/training.py --data FOLDER [--steps 30] [--curves docs/pretraining.svg]

Both start from the same weights and see the same batches. Each draws its own dropout.
"""

from __future__ import annotations

import json
import statistics
import tempfile
from pathlib import Path

import common as c
import torch_training

MINILM, SCORE_EVERY = "sentence-transformers/all-MiniLM-L6-v2", 100
Result = tuple[list[dict[str, float]], float]  # The log, and the most MiB held.


def job(name: str, data: Path, steps: int | None):
    from graphrt.train import finetuning, pretraining

    if name == "pretrain":
        return pretraining.job(data / "wikitext2.txt", steps=steps)
    options = {"steps": steps} if steps else {"epochs": 1}
    train, validation = data / "sst2-train.jsonl", data / "sst2.jsonl"
    return finetuning.job(MINILM, train, validation=validation, lr=1e-4, **options)


def peak() -> float:
    return int(c.proc_field("/proc/self/status", "VmHWM").split()[0]) / 1024


def ours(folder: Path, *which) -> Result:
    job(*which).run(folder / "run", SCORE_EVERY, False)
    return [json.loads(x) for x in (folder / "run/log.jsonl").read_text().splitlines()], peak()


def stage(folder: Path, *which) -> None:
    torch_training.stage(job(*which), folder)


def theirs(folder: Path, *_) -> Result:
    return list(torch_training.steps(folder, SCORE_EVERY)), peak()


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("--jobs", type=c.names, default=["finetune", "pretrain"])
    parser.add_argument("--steps", type=int, help="in place of one epoch, and of 1,000")
    parser.add_argument("--curves", type=Path, help="an SVG of the held-out masked-token losses")
    args, lines = c.begin(parser), {}
    c.table("Training", ["Job", "Run by", "Median step, ms", "Peak MiB", "Held out"])
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            given = Path(folder), name, args.data, args.steps
            c.isolated(stage, *given)
            for who, function in (("graphrt", ours), ("PyTorch", theirs)):
                log, memory = c.isolated(function, *given)
                pace = statistics.median(x["seconds"] for x in log) * 1e3
                held = (f"{k[9:]} {x:.3f}" for k, x in log[-1].items() if k.startswith("held_out_"))
                c.row(name, who, f"{pace:.0f}", f"{memory:.0f}", ", ".join(held))
                key = "held_out_masked_loss"
                lines[who] = [(x["step"], x[key]) for x in log if key in x]
    if args.curves:
        from graphrt.drawing.curves import curves

        args.curves.write_text(curves(lines, "step", "held-out masked-token loss"))


if __name__ == "__main__":
    main()
