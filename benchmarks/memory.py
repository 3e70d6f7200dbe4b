"""Read graphrt's peak resident memory after it embeds many texts in one call, cache warm.

    python benchmarks/memory.py google-bert/bert-base-uncased --data FOLDER

The output array is subtracted. The caller's list of texts is not; its size is shown beside.
"""

from __future__ import annotations

import os
import random
import sys
import tempfile
from pathlib import Path

import common as c
from engines import Setup, graphrt

MIB = 2**20


def short_texts(data: Path, count: int) -> list[str]:
    """Runs of 3 to 20 words from random places in the passages."""
    passages, rng = c.column(data / "passages.jsonl", "text"), random.Random(0)
    texts = []
    for _ in range(count):
        words, length = rng.choice(passages).split(), rng.randint(3, 20)
        texts.append(" ".join(words[rng.randrange(len(words) - length) :][:length]))
    return texts


def measure(folder: Path, precision: str, data: Path, count: int) -> dict:
    texts = short_texts(data, count)
    vectors = graphrt(Setup(folder, None, precision))(texts)
    peak = int(c.proc_field("/proc/self/status", "VmHWM").split()[0]) * 1024
    return {
        "mib": (peak - vectors.nbytes) / MIB,
        "output_mib": vectors.nbytes / MIB,
        "texts_mib": sum(map(sys.getsizeof, texts), sys.getsizeof(texts)) / MIB,
    }


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--counts", type=lambda s: [*map(int, c.names(s))], default="10000,100000")
    parser.add_argument("--precisions", type=c.names, default=["default", "int8"])
    args = c.begin(parser)
    folder = c.checkpoint(args.model)
    c.table(
        f"Peak resident memory in MiB, {args.model}",
        ["Precision", "Texts", "Peak, output aside", "Of which the texts", "Output"],
    )
    results: dict[str, dict] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHRT_CACHE"] = cache
        for precision in args.precisions:
            call = (measure, folder, precision, args.data)
            if c.attempt(precision, c.isolated, *call, 100):  # Fills the cache.
                for count in args.counts:
                    r = results.setdefault(precision, {})[count] = c.isolated(*call, count)
                    sizes = (f"{r[key]:.0f}" for key in ("mib", "texts_mib", "output_mib"))
                    c.row(precision, f"{count:,}", *sizes)
    c.finish(args, model=args.model, results=results)


if __name__ == "__main__":
    main()
