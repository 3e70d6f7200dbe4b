"""Each task through each interface, at three sizes, beside its twin in PyTorch.

    python benchmarks/interfaces.py --data FOLDER --transformers4 PYTHON

A call is timed in Python, over loopback to the server, and in the exported C library. A process is
timed from a JSON Lines file to another, with the cache warm. Generating reads and writes four
tokens for each unit of size.
"""

from __future__ import annotations

import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path

import common as c
import jobs
import numpy as np
from server import running

import graphrt as rt

SIZES = (1, 16, 160)
MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L12-v2",
    "classify": c.SST2,
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "tag": "dslim/bert-base-NER",
    "answer": "distilbert/distilbert-base-cased-distilled-squad",
    "fill-mask": "distilbert/distilbert-base-uncased",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
GRAPHRT = (sys.executable, "-m", "graphrt")
Rows = list[dict]


def rows_for(task: str, data: Path, size: int) -> Rows:
    """From the ends of the files, which no other benchmark reaches."""
    sentences = c.column(data / "stsb.jsonl", "b")
    match task:
        case "generate":
            words = " ".join(c.column(data / "passages.jsonl", "text")[-20:]).split()
            return [{"text": " ".join(words[: 3 * size]), "tokens": 4 * size}]
        case "embed":
            rows = [{"text": text} for text in sentences]
        case "fill-mask":
            rows = jobs.cloze(sentences, "[MASK]").rows
        case "rerank":
            rows = jobs.ranking(data).rows
            rows = [row | {"query": rows[-1]["query"]} for row in rows]
        case _:
            works = {"classify": jobs.sentiment, "tag": jobs.entities, "answer": jobs.questions}
            rows = works[task](data).rows
    return rows[-size:]


def median(call: Callable[[], object]) -> float:
    """Seconds, after a call to warm up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < 1:
        times.append(c.seconds(lambda _: call(), []))
    return statistics.median(times[1:])


def in_python(task: str, rows: Rows) -> float:
    model, columns = rt.load(MODELS[task]), [[row[key] for row in rows] for key in rows[0]]
    if task == "generate":
        return median(lambda: model.generate(*rows[0].values(), temperature=0))
    return median(lambda: jobs.TASKS[task][0](model, *columns))


def served(task: str, rows: Rows, port: int) -> float:
    columns, connection = (
        {key: [row[key] for row in rows] for key in rows[0]},
        HTTPConnection("127.0.0.1", port),
    )
    match task:
        case "generate":
            prompt, tokens = rows[0].values()
            route, body = (
                "v1/completions",
                {"prompt": prompt, "max_tokens": tokens, "temperature": 0},
            )
        case "classify":
            route, body = "predict", {"inputs": [[text] for text in columns["text"]]}
        case "rerank":
            route, body = task, {"query": rows[0]["query"], "texts": columns["text"]}
        case _:
            route, body = task, columns if task == "answer" else {"inputs": columns["text"]}

    def call() -> None:
        connection.request("POST", f"/{route}", json.dumps(body).encode())
        reply = connection.getresponse()
        assert reply.read() and reply.status == 200

    return median(call)


def in_c(folder: Path, rows: Rows) -> float:
    library, model = ctypes.CDLL(str(folder / "libgraphrt_model.so")), ctypes.c_void_p()
    assert not library.graphrt_model_load(bytes(folder), c.CORES, ctypes.byref(model))
    texts = [text.encode() for row in rows for text in row.values()]
    results = np.empty((len(rows), library.graphrt_model_width()), np.float32)
    run = library["graphrt_model_run_" + ("pairs" if len(texts) > len(rows) else "batch")]
    arguments = (ctypes.c_char_p * len(texts))(*texts), None, ctypes.c_size_t(len(rows))

    def call() -> None:
        assert not run(model, *arguments, results.ctypes)

    return median(call)


def process(*command: object) -> float:
    began = time.perf_counter()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - began


def measure(task: str, size: int, rows: Rows, python: str, scratch: Path) -> None:
    model, source, out = MODELS[task], scratch / "in.jsonl", scratch / "twin.json"
    source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    calls = [c.isolated(in_python, task, rows)]
    with running(*GRAPHRT, "serve", "-m", model, "--port") as (port, _):
        calls.append(served(task, rows, port))
    calls.append(c.isolated(in_c, scratch, rows) if (scratch / "graphrt_model").exists() else None)
    twin = (python, Path(__file__).with_name("twin.py"), task, model, source, out)
    process(*twin)
    theirs = json.loads(out.read_text())
    options = ("-n", rows[0]["tokens"], "--temperature", 0) if task == "generate" else ()
    command = (*GRAPHRT, task, "-m", model, "-f", source, "-o", scratch / "out.jsonl", *options)
    whole = min(process(*command) for _ in range(2)), process(*twin, theirs["batch"])
    cells = [f"{1e3 * x:,.1f}" if x else "" for x in (*calls, theirs["seconds"])]
    c.row(
        task, str(size), *cells, f"{theirs['seconds'] / calls[0]:.1f}", *[f"{x:.2f}" for x in whole]
    )


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("--transformers4", default=sys.executable, help="a Python that has it")
    parser.add_argument("--only", type=c.names, default=list(MODELS), help=",".join(MODELS))
    args = c.begin(parser)
    headings = ["Python, ms", "Server", "C", "Twin", "Times", "Command, s", "Twin's script"]
    c.table(", ".join(MODELS[task] for task in args.only), ["Task", "Size", *headings])
    for task in args.only:
        python = args.transformers4 if task == "answer" else sys.executable
        with tempfile.TemporaryDirectory() as scratch:
            if task in ("embed", "classify", "rerank"):
                process(*GRAPHRT, "export", "-m", MODELS[task], "-o", scratch, "--task", task)
            for size in SIZES:
                measure(task, size, rows_for(task, args.data, size), python, Path(scratch))


if __name__ == "__main__":
    main()
