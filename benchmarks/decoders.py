"""Prompts and decoding beside llama-bench, on the same GGUF files.

    python benchmarks/decoders.py --data FOLDER --llama CHECKOUT --llama-bench PROGRAM

The files are SmolLM2-135M, and random weights in DeepSeek V2-Lite's widths with four layers. Both
programs read 512 tokens, and write 128 from an empty cache. llama.cpp keeps its better attention.
With --llama-server, the Q8_0 file is also timed deep in a context, and serving eight clients.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import common as c
import gguf
import numpy as np
from llama_files import gguf_file, lite_file
from server import running

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["smol-f16", "smol-q8_0", "smol-q4_0", "lite-q2_k", "lite-q3_k_m"]
PROMPT, WRITTEN, REPEATS, THREADS = 512, 128, 3, c.CORES
DEEP, CLIENTS = 2000, 8


def bandwidth() -> float:
    """Bytes a second that all the cores can read: the best of two ways, over ten tries."""
    import graphrt as rt

    data, graph = np.ones((2**14, 2**14), np.float32), rt.Graph()
    graph.output("sums", rt.ops.sum(graph.parameter("data", data), axis=-1))
    program, pool = rt.compile(graph), ThreadPoolExecutor(THREADS)
    ways = [program.run, lambda: list(pool.map(np.max, np.array_split(data.view("u1"), THREADS)))]
    return data.nbytes / min(c.seconds(lambda _, way=way: way(), []) for way in ways * 5)


def bytes_per_token(path: Path) -> float:
    sizes = {each.name: each.n_bytes for each in gguf.GGUFReader(path).tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return sum(size * (6 / 64 if "_exps" in name else 1) for name, size in sizes.items())


def theirs(program: Path, path: Path, past: int = 0) -> tuple[float, float]:
    options = f"-p {PROMPT} -n {WRITTEN} -d {past} -r {REPEATS} -t {THREADS} -fa 0,1 -o json"
    command = [program, "-m", path, *options.split()]
    runs = json.loads(subprocess.run(command, capture_output=True).stdout)
    return tuple(
        max(statistics.median(x["samples_ts"]) for x in runs if x[key])
        for key in ("n_prompt", "n_gen")
    )


def ours(path: Path, precision: str, past: int = 0) -> tuple[float, float]:
    import graphrt as rt
    from graphrt.tasks.generation.session import Session

    programs = rt.load(path, precision=precision).generator.programs
    ids = np.random.default_rng(0).integers(0, programs.vocabulary, PROMPT).tolist()

    session = Session(programs)
    for first in range(0, past, PROMPT):
        session.feed(programs.next, ids[: past - first])

    def rate(runs: list[list[int]]) -> float:
        rates = []
        for _ in range(REPEATS + 1):
            del session.tokens[past:]
            began = time.perf_counter()
            for run in runs:
                session.feed(programs.next, run).argmax()
            rates.append((len(session.tokens) - past) / (time.perf_counter() - began))
        return statistics.median(rates[1:])

    return rate([ids]), rate([[token] for token in ids[:WRITTEN]])


def served(*command: object) -> float:
    """Tokens a second, for all the clients together."""

    def ask(number: int) -> int:
        body = {"prompt": f"Chapter {number}. Once upon a time", "max_tokens": 64, "temperature": 0}
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", json.dumps(body).encode())
        return json.load(connection.getresponse())["usage"]["completion_tokens"]

    with running(*command, "--port") as (port, _), ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(ask, range(CLIENTS)))
        began = time.perf_counter()
        return sum(pool.map(ask, range(CLIENTS, 4 * CLIENTS))) / (time.perf_counter() - began)


def under_load(args: argparse.Namespace) -> None:
    path = gguf_file(c.checkpoint(SMOL), "q8_0", args.llama)
    peer = theirs(args.llama_bench, path, DEEP)
    peer += (served(args.llama_server, "-m", path, "-np", CLIENTS, "-c", 4096, "--log-disable"),)
    own = c.isolated(ours, path, "auto", DEEP)
    own += (served(sys.executable, "-m", "graphrt", "serve", "-m", path),)
    c.table("smol-q8_0, tokens/s", ["", "graphrt", "llama.cpp", "Times"])
    names = f"Prompt, after {DEEP:,}", f"Decoding, after {DEEP:,}", f"Serving {CLIENTS} clients"
    for name, a, b in zip(names, own, peer, strict=True):
        c.row(name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}")


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--files", type=c.names, default=FILES)
    args = c.begin(parser)
    kinds = (name.split("-") for name in args.files)
    paths = [
        lite_file(kind) if model == "lite" else gguf_file(c.checkpoint(SMOL), kind, args.llama)
        for model, kind in kinds
    ]
    most = c.isolated(bandwidth)
    headings = [
        "File",
        "Run by",
        "Prompt, tokens/s",
        "Times",
        "Decoding, tokens/s",
        "Times",
        "Of bandwidth",
    ]
    c.table(f"Memory is read at {most / 1e9:.1f} GB/s.", headings)
    for name, path in zip(args.files, paths, strict=True):
        size, rates = bytes_per_token(path), {"llama.cpp": (peer := theirs(args.llama_bench, path))}
        rates["graphrt default"] = c.isolated(ours, path, "auto")
        if not name.endswith("f16"):
            rates["graphrt int8"] = c.isolated(ours, path, "int8")
        for who, (read, written) in rates.items():
            cells = (
                f"{read:,.0f} {read / peer[0]:.2f} {written:.1f} {written / peer[1]:.2f}".split()
            )
            c.row(name, who, *cells, f"{written * size / most:.0%}")
    if args.llama_server:
        under_load(args)


if __name__ == "__main__":
    main()
