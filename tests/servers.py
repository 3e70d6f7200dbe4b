"""A real `graphrt serve` on loopback, for as long as a block lasts."""

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

from fixtures import MODELS
from starlette.testclient import TestClient

import graphrt as rt
from graphrt.serve.app import create_app

EVERY_TASK = [MODELS / name for name in ("sentence-prompts", "bert-classifier", "cross-encoder")]
EVERY_TASK += [MODELS.parent / "families" / f"bert.{x}" for x in ("tag", "answer", "fill_mask")]
EVERY_TASK += [MODELS.parent / "decoders" / "llama"]


@contextlib.contextmanager
def serving(*arguments, before="", **environment):
    """`before` is Python, which the process runs first."""
    script = f"{before}\nfrom graphrt.cli.main import main; main()"
    command = [sys.executable, "-c", script, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stderr.readline()
            assert "serving on http://127.0.0.1:" in line, line + process.stderr.read()
            url, known = line.split()[-1], environment.get("GRAPHRT_API_KEY")

            def call(path, body=None, key=known):
                """The status, and the JSON or the text of the reply."""
                with contextlib.closing(http.client.HTTPConnection(url[7:], timeout=100)) as link:
                    data = body if isinstance(body, bytes | None) else json.dumps(body)
                    headers = {"Authorization": f"Bearer {key}"} if key else {}
                    link.request("GET" if body is None else "POST", path, data, headers)
                    reply = link.getresponse()
                    parse = (
                        json.loads
                        if "json" in reply.getheader("content-type", "")
                        else bytes.decode
                    )
                    return reply.status, parse(reply.read())

            yield SimpleNamespace(url=url, port=int(url.split(":")[-1]), process=process, call=call)
        finally:
            process.kill()


def metric(server, name):
    lines = server.call("/metrics")[1].splitlines()
    return float(next(line.split()[-1] for line in lines if line.startswith(f"{name} ")))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def request(path, body, length=None):
    """The bytes of a POST, which may claim a length that it does not have."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length or len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def connect(server, sent=b""):
    """With a small buffer, so that a reply which is not read stays with the server."""
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    link.settimeout(60)
    link.connect(("127.0.0.1", server.port))
    link.sendall(sent)
    return link


@functools.cache
def loaded(folder):
    return rt.load(folder, precision="f32")


def client_of(*folders, **options):
    """A server in this process."""
    app = create_app([*map(loaded, folders)], **options)
    return TestClient(app, base_url="http://127.0.0.1:8090")
