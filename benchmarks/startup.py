"""Time a new process to its first vector, and read its peak resident memory.

    python benchmarks/startup.py sentence-transformers/all-MiniLM-L6-v2 --data FOLDER

Every entrant opens a local folder, offline, with its files in the page cache. GNU time reads
the peak, because the one that a large parent sees starts from its own size.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import common as c
from engines import label

START = "import sys\nfolder, converted, precision, text = sys.argv[1:]\n"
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
    "onnxruntime-f32", "onnxruntime-int8", "st-f32", "exported-default", "llamacpp-f16",
    "llamacpp-q8_0",
]  # fmt: skip


def start(command: list, cache: str) -> tuple[float, float]:
    """Seconds until the vector is printed, and the process's peak MiB."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GRAPHRT_CACHE": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    began = time.perf_counter()
    with subprocess.Popen(["time", "-f", "%M", *command], env=env, **pipes) as process:
        process.stdout.readline()
        elapsed = time.perf_counter() - began
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors)
    return elapsed, int(errors.split()[-1]) / 1024


def command_of(entrant: str, args: argparse.Namespace, scratch: str) -> list:
    engine, precision, *_ = entrant.split("-")
    folder, text = c.checkpoint(args.model), c.column(args.data / "squad.jsonl", "question")[0]
    options = ["-p", text, "-t", str(c.CORES)]
    if engine == "exported":
        export = [sys.executable, "-m", "graphrt", "export", "-m", folder, "-o", scratch]
        subprocess.run(
            [*export, "--pooling", "mean", "--normalize"], check=True, capture_output=True
        )
        return [f"{scratch}/graphrt_model", "-m", scratch, *options]
    converted = c.converted(args.model, args.data)
    if engine == "llamacpp":
        options += ["--no-warmup", "--pooling", "mean"]
        return [args.llama_embedding, "-m", converted / f"{precision}.gguf", *options]
    script = START + SCRIPTS[engine] + "print(flush=True)"
    return [sys.executable, "-P", "-c", script, folder, converted, precision, text]


def measure(commands: dict[str, list], runs: int) -> dict[str, list[float]]:
    """Entrants take turns, so that a drift in the machine's speed falls on all alike."""
    samples: dict[str, list] = {entrant: [] for entrant in commands}
    with tempfile.TemporaryDirectory() as warm:
        for _ in range(runs + 1):  # The first round fills the caches, and is not counted.
            for entrant, command in commands.items():
                with tempfile.TemporaryDirectory() as fresh:
                    samples[entrant].append(start(command, fresh if "empty" in entrant else warm))
    return {x: [*map(statistics.median, zip(*samples[x][1:], strict=True))] for x in samples}


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--only", type=c.names, default=ENTRANTS, help=",".join(ENTRANTS))
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument(
        "--llama-embedding", help="llama.cpp's program; without it, that is left out"
    )
    args = c.begin(parser)
    entrants = [x for x in args.only if args.llama_embedding or "llamacpp" not in x]
    with tempfile.TemporaryDirectory() as scratch:
        results = measure({x: command_of(x, args, scratch) for x in entrants}, args.runs)
    title = f"New process to first vector, {args.model}, median of {args.runs}"
    c.table(title, ["", "Seconds", "Peak MiB"])
    for entrant, (seconds, mib) in results.items():
        c.row(label(entrant).replace("-empty", ", empty cache"), f"{seconds:.3f}", f"{mib:.0f}")
    c.finish(args, model=args.model, results=results)


if __name__ == "__main__":
    main()
