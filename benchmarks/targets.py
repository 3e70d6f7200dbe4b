"""Time each precision on each instruction set that this CPU runs, on the race's texts.

python benchmarks/targets.py sentence-transformers/all-MiniLM-L6-v2 --data FOLDER
"""

from __future__ import annotations

import os
from pathlib import Path

import common as c
from engines import Setup, graphrt


def measure(folder: Path, target: str, precision: str, work: c.Work) -> dict:
    os.environ["GRAPHRT_TARGET"] = target
    embed = graphrt(Setup(folder, None, precision))
    for texts in work.values():  # The warm-up.
        embed(texts)
    return {name: c.rate(embed, texts) for name, texts in work.items()}


def main() -> None:
    from graphrt.simd.targets import host_targets

    targets = [target.name for target in host_targets()]
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--only", type=c.names, default=targets, help=",".join(targets))
    parser.add_argument("--sentences", type=int, default=400)
    parser.add_argument("--passages", type=int, default=40)
    args = c.begin(parser)
    folder, work = c.checkpoint(args.model), c.workload(args.data, args.sentences, args.passages)
    c.table(
        args.model, ["Target", "Precision", "Sentences/s", "Times f32", "Passages/s", "Times f32"]
    )
    results: dict[str, dict] = {}
    for target in args.only:
        rows = results[target] = {}
        for precision in c.PRECISIONS:
            call = (measure, folder, target, precision, work)
            if r := c.attempt(f"{target} | {precision}", c.isolated, *call):
                rows[precision] = r
                gain = {k: f"{r[k] / rows['f32'][k]:.2f}" if "f32" in rows else "" for k in r}
                c.row(
                    target, precision, f"{r['sentences']:,.0f}", gain["sentences"],
                    f"{r['passages']:.1f}", gain["passages"],
                )  # fmt: skip
    c.finish(args, model=args.model, results=results)


if __name__ == "__main__":
    main()
