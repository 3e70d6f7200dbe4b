"""Load graphrt's server and its peers over loopback, and compare with the Python API.

    python benchmarks/server.py sentence-transformers/all-MiniLM-L6-v2 --data FOLDER \\
        --llama CHECKOUT --llama-server PROGRAM

Clients share the cores with the server, so they are bare sockets. Every phase ends by itself.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import common as c
import numpy as np
from llama_files import gguf_file

SECONDS, OVERLOAD_SECONDS = 6, 60
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
Check = Callable[[int, int, bytes], None]  # Takes the request's number, the status and the body.


def request(texts: str | list[str]) -> bytes:
    body = json.dumps({"input": texts, "model": "m", "encoding_format": "float"}).encode()
    head = "POST /v1/embeddings HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def succeeded(_: int, status: int, body: bytes) -> None:
    assert status == 200, body


async def clients(
    port: int,
    requests: list[bytes],
    count: int,
    seconds: float,
    check: Check = succeeded,
    rest: float = 0,
) -> list[float]:
    """The time that each request took, from `count` clients that each send one after another."""
    times, numbers, end = [], itertools.cycle(range(len(requests))), time.perf_counter() + seconds

    async def client() -> None:
        while time.perf_counter() < end:  # Again, if the server closes the connection.
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            head = b""
            while b"connection: close" not in head and (began := time.perf_counter()) < end:
                writer.write(requests[number := next(numbers)])
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                times.append(time.perf_counter() - began)
                check(number, int(head[9:12]), body)
                if rest:
                    await asyncio.sleep(rest)
            writer.close()

    await asyncio.gather(*(client() for _ in range(count)))
    return times


def load(port: int, requests: list[bytes], count: int) -> tuple[float, float]:
    """Requests a second, and the median milliseconds."""
    asyncio.run(clients(port, requests, count, 1))
    began, times = time.perf_counter(), asyncio.run(clients(port, requests, count, SECONDS))
    return len(times) / (time.perf_counter() - began), 1e3 * statistics.median(times)


@contextmanager
def running(*command: object) -> Iterator[tuple[int, int]]:
    """A server's port and process. The port follows the command."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), str(port)], **quiet) as process:
        try:
            for _ in range(600):
                try:
                    asyncio.run(clients(port, [HEALTH], 1, 0.05))
                    break
                except (OSError, AssertionError):
                    time.sleep(0.2)
            yield port, process.pid
        finally:
            process.kill()


def twin(model: str, port: int) -> None:
    """The same route over sentence-transformers, with waiting requests batched as ours are."""
    import orjson
    import uvicorn
    from fastapi import Body, FastAPI, Response
    from sentence_transformers import SentenceTransformer

    app, encoder, waiting, busy = FastAPI(), SentenceTransformer(model), [], asyncio.Lock()

    app.get("/health")(lambda: None)

    @app.post("/v1/embeddings")
    async def embeddings(body: dict = Body()):  # noqa: B008
        texts, vectors = [body["input"]] if isinstance(body["input"], str) else body["input"], []
        waiting.append((texts, vectors))
        async with busy:
            if not vectors:
                taken, waiting[:] = waiting[:], []
                done = iter(
                    await asyncio.to_thread(encoder.encode, [x for t, _ in taken for x in t])
                )
                for own, results in taken:
                    results += [{"embedding": next(done)} for _ in own]
        return Response(orjson.dumps({"data": vectors}, option=orjson.OPT_SERIALIZE_NUMPY))

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


def in_python(
    name: str, texts: list[str], batches: list[list[str]]
) -> tuple[float, float, np.ndarray]:
    import graphrt as rt

    model = rt.load(name)
    vectors = model.embed(texts, normalize=True)
    one = c.latency(lambda each: model.embed(each, normalize=True), texts)
    many = c.rate(lambda _: [model.embed(each, normalize=True) for each in batches], batches)
    return one, many, vectors


async def overload(port: int, pid: int, singles: list[bytes], vectors: np.ndarray) -> None:
    statuses, memory = Counter(), []

    def check(number: int, status: int, body: bytes) -> None:
        statuses[status] += 1
        if status != 429:
            assert (np.float32(json.loads(body)["data"][0]["embedding"]) == vectors[number]).all()

    def note_memory(*_: object) -> None:
        memory.append(int(c.proc_field(f"/proc/{pid}/status", "VmRSS").split()[0]) >> 10)

    _, times = await asyncio.gather(
        clients(port, singles, 320, OVERLOAD_SECONDS, check),
        clients(port, [HEALTH], 1, OVERLOAD_SECONDS, note_memory, rest=0.2),
    )
    print(f"\n320 clients for {OVERLOAD_SECONDS} s, each vector checked: statuses {dict(statuses)}")
    print(
        f"/health: median {1e3 * statistics.median(times):.0f} ms, worst {1e3 * max(times):.0f} ms"
    )
    print(f"MiB, through the run: {memory[len(memory) // 6 :: len(memory) // 6]}")


def main() -> None:
    parser = c.options(__doc__)
    parser.add_argument("model", help="a hub name")
    parser.add_argument("--llama", type=Path, help="llama.cpp's source; without it, no peers run")
    parser.add_argument("--llama-server", type=Path, help="its llama-server")
    parser.add_argument("--no-overload", action="store_true")
    args = c.begin(parser)
    texts = c.workload(args.data, 448, 0)["sentences"]
    batches = [texts[first : first + 64] for first in range(0, len(texts), 64)]
    singles, large = list(map(request, texts)), list(map(request, batches))
    servers = {"graphrt": [sys.executable, "-m", "graphrt", "serve", "-m", args.model, "--port"]}
    if args.llama:
        servers["sentence-transformers"] = [sys.executable, __file__, "twin", args.model]
        for kind in ("f16", "q8_0"):
            path = gguf_file(c.checkpoint(args.model), kind, args.llama)
            options = (
                "--embeddings -np 32 -kvu -c 4096 -b 512 -ub 512 --log-disable --host 127.0.0.1"
            )
            servers[f"llama.cpp {kind}"] = [
                args.llama_server,
                "-m",
                path,
                *options.split(),
                "--port",
            ]

    one, many, vectors = c.isolated(in_python, args.model, texts, batches)
    c.table(args.model, ["", "One client, ms", "32 clients, requests/s", "64 texts, requests/s"])
    c.row("graphrt in Python", f"{one:.2f}", "", f"{many:.1f}")
    for name, command in servers.items():
        with running(*command) as (port, _):
            cells = load(port, singles, 1)[1], load(port, singles, 32)[0], load(port, large, 1)[0]
        c.row(name, f"{cells[0]:.2f}", f"{cells[1]:,.0f}", f"{cells[2]:.1f}")
    if not args.no_overload:
        with running(*servers["graphrt"]) as (port, pid):
            asyncio.run(overload(port, pid, singles, vectors))


if __name__ == "__main__":
    twin(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["twin"] else main()
