"""Time a new process to its first vector, and read its peak resident memory.

    python benchmarks/startup.py sentence-transformers/all-MiniLM-L6-v2 --data FOLDER

Every entrant opens a local folder, offline, with its files in the page cache. The process reads
its own VmHWM, because the ru_maxrss that a parent sees starts from the parent's size.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

import common as c
from engines import label

START = "import sys\nfolder, converted, precision, text = sys.argv[1:]\n"
REPORT = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"
SCRIPTS = {
    "graphrt": """
import graphrt as rt
model = rt.load(folder, precision="auto" if precision == "default" else precision)
model.embed(text, pooling="mean", normalize=True)
""",
    "onnxruntime": """
import os, numpy as np, onnxruntime as ort
from tokenizers import Tokenizer
options = ort.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
session = ort.InferenceSession(f"{converted}/fused-{precision}.onnx", options)
ids = np.array([Tokenizer.from_file(f"{converted}/tokenizer.json").encode(text).ids])
vector = session.run(None, {"ids": ids, "mask": np.ones_like(ids)})[0][0].mean(0)
vector /= np.linalg.norm(vector)
""",
    "st": """
from sentence_transformers import SentenceTransformer
SentenceTransformer(folder, device="cpu").encode(text, normalize_embeddings=True)
""",
}
ENTRANTS = [
    "graphrt-default", "graphrt-int8", "graphrt-default-empty", "graphrt-int8-empty",
    "onnxruntime-f32", "onnxruntime-int8", "st-f32",
]  # fmt: skip


def start(script: str, arguments: list, cache: str) -> tuple[float, float]:
    """Seconds until the vector exists, and peak MiB by then."""
    command = [sys.executable, "-P", "-c", START + script + REPORT, *arguments]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GRAPHRT_CACHE": cache}
    began = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        elapsed = time.perf_counter() - began
    if process.returncode:
        raise RuntimeError(f"exit status {process.returncode}")
    return elapsed, int(line) / 1024


def measure(entrants: list[str], paths: tuple, text: str, runs: int) -> dict[str, dict]:
    """Entrants take turns, so that a drift in the machine's speed falls on all alike."""
    samples: dict[str, list] = {entrant: [] for entrant in entrants}
    with tempfile.TemporaryDirectory() as warm:
        for _ in range(runs + 1):  # The first round fills the caches, and is not counted.
            for entrant in entrants:
                engine, precision, *empty = entrant.split("-")
                with tempfile.TemporaryDirectory() as fresh:
                    arguments, cache = [*paths, precision, text], fresh if empty else warm
                    samples[entrant].append(start(SCRIPTS[engine], arguments, cache))
    return {
        entrant: dict(
            zip(
                ("seconds", "mib"),
                map(statistics.median, zip(*taken[1:], strict=True)),
                strict=True,
            )
        )
        for entrant, taken in samples.items()
    }


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--only", type=c.names, default=ENTRANTS, help=",".join(ENTRANTS))
    parser.add_argument("--runs", type=int, default=9)
    args = c.begin(parser)
    paths = c.checkpoint(args.model), c.converted(args.model, args.data)
    text = c.column(args.data / "squad.jsonl", "question")[0]
    title = f"New process to first vector, {args.model}, median of {args.runs}"
    c.table(title, ["", "Seconds", "Peak MiB"])
    results = measure(args.only, paths, text, args.runs)
    for entrant, r in results.items():
        name = label(entrant).replace("-empty", ", empty cache")
        c.row(name, f"{r['seconds']:.3f}", f"{r['mib']:.0f}")
    c.finish(args, model=args.model, results=results)


if __name__ == "__main__":
    main()
