"""What the benchmarks share: options, workloads, separate processes, timers and tables."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from engines import Embed, unit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRECISIONS = ["f32", "int16", "int8"]
PACKAGES = (
    "graphrt", "llvmlite", "numpy", "tokenizers", "torch", "transformers", "sentence-transformers",
    "onnxruntime", "openvino", "nncf", "ctranslate2", "llama-cpp-python",
)  # fmt: skip
NO_TELEMETRY = (
    "OPENVINO_TELEMETRY_OPTOUT",
    "HF_HUB_DISABLE_TELEMETRY",
    "NNCF_CI",
    "ORT_DISABLE_TELEMETRY",
)
CORES = len(os.sched_getaffinity(0))
Work = dict[str, list[str]]


def names(text: str) -> list[str]:
    return text.split(",")


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of .jsonl data sets")
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser


def begin(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Read the options, set the environment that entrants inherit, and describe the machine."""
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would slow a peer down.
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(NO_TELEMETRY, "1"))
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    print(machine(), flush=True)
    return args


def finish(args: argparse.Namespace, **results: Any) -> None:
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")


def proc_field(path: str, key: str) -> str:
    fields = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for name, _, value in fields if name.strip() == key), "")


def machine() -> str:
    cpu = proc_field("/proc/cpuinfo", "model name") or platform.machine()
    if target := os.environ.get("GRAPHRT_TARGET"):
        cpu += f" (GRAPHRT_TARGET={target})"
    versions = [
        f"{name} {found.version}"
        for name in PACKAGES
        if (found := next(iter(metadata.distributions(name=name)), None))
    ]
    return f"{cpu}, {CORES} cores. Python {platform.python_version()}, {', '.join(versions)}."


def checkpoint(model: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="onnx/*"))


def converted(model: str, data: Path) -> Path:
    """The folder with the model in each peer's format, made on first use."""
    out = Path.home() / ".cache/graphrt-race" / model.replace("/", "--")
    if not (out / "tokenizer.json").exists():
        script = Path(__file__).with_name("convert.py")
        command = [sys.executable, script, checkpoint(model), out, data / "calibration.jsonl"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return out


def column(path: Path, key: str) -> list:
    return [json.loads(line)[key] for line in path.read_text("utf-8").splitlines()]


def workload(data: Path, sentences: int, passages: int) -> Work:
    return {
        "sentences": column(data / "stsb.jsonl", "a")[::3][:sentences],
        "passages": column(data / "passages.jsonl", "text")[:passages],
    }


def isolated(function: Callable, *arguments: Any) -> Any:
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def attempt(name: str, function: Callable, *arguments: Any) -> Any:
    """An entrant may not support this CPU. Its row says so, and the others still run."""
    try:
        return function(*arguments)
    except Exception as error:
        row(name, f"did not run: {error!r:.120}")
        return None


def seconds(embed: Embed, texts: list[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def rate(embed: Embed, texts: list[str]) -> float:
    """Texts per second in the median pass, over at least two passes and one second."""
    passes: list[float] = []
    while len(passes) < 2 or sum(passes) < 1:
        passes.append(seconds(embed, texts))
    return len(texts) / statistics.median(passes)


def latency(embed: Embed, texts: list[str]) -> float:
    """Median milliseconds for one text a call, after a pass to warm up."""
    times = [seconds(embed, [text]) for text in texts * 2]
    return 1e3 * statistics.median(times[len(texts) :])


def stray(vectors: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """1 - cosine, as half the squared distance of unit vectors, which has no cancellation."""
    errors = np.square(unit(vectors.astype(np.float64)) - unit(truth.astype(np.float64))).sum(1) / 2
    return {"mean": float(errors.mean()), "worst": float(errors.max())}


def table(title: str, headings: Iterable[str]) -> None:
    """Start a Markdown table. Rows are printed as they are measured."""
    headings = list(headings)
    print(f"\n{title}\n")
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
