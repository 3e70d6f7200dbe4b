"""The server's limits, against clients that stall and requests that ask for much."""

import contextlib
import http.client
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fixtures import MODELS
from servers import EVERY_TASK, client_of, connect, metric, request, serving, wait_until

from graphrt.serve.admission import Claim

pytestmark = pytest.mark.xdist_group("server")
BERT = ["-m", MODELS / "bert", "--precision", "f32"]
LARGE = request("/embed", {"inputs": ["a"] * 2048})  # Its reply has about 750 kB.
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server():
    """It gives a client two seconds."""
    limits = ["--max-concurrent-requests", 2, "--client-timeout", 2]
    with serving(*BERT, "-m", EVERY_TASK[-1], *limits) as server:
        yield server
        server.process.terminate()
        assert (server.process.wait(60), server.process.stderr.read()) == (0, "")


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(connect(*arguments))


def small(server):
    return server.call("/embed", {"inputs": "a"})[0]


def rest(link):
    """All that comes until the server ends the connection."""
    found = b""
    with contextlib.suppress(ConnectionResetError):
        while part := link.recv(1 << 16):
            found += part
    return found


def begun(link):
    return link.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 200"


def test_a_request_counts_until_its_reply_has_left(opened):
    limits = ["--max-concurrent-requests", 2, "--client-timeout", 999, "--shutdown-timeout", 1]
    with serving(*BERT, *limits) as server:
        first, second = opened(server, LARGE), opened(server, LARGE)
        assert begun(first) and begun(second)
        assert (small(server), server.call("/health")[0]) == (429, 200)
        (reply := http.client.HTTPResponse(first)).begin()
        assert len(json.load(reply)) == 2048
        assert small(server) == 200

        opened(server, b"POST /embed HTTP/1.1\r\nhos")
        server.process.terminate()  # The second reply is still unread.
        assert server.process.wait(60) == 0
        assert "--shutdown-timeout" in server.process.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_second_signal_ends_it_at_once(opened, stop):
    with serving(*BERT, "--client-timeout", 999, "--shutdown-timeout", 999) as server:
        idle = opened(server)
        assert begun(opened(server, LARGE))
        server.process.send_signal(stop)
        assert rest(idle) == b"" and server.process.poll() is None
        server.process.send_signal(stop)
        assert server.process.wait(60) == 128 + stop


def test_a_client_that_stalls_before_its_request_is_whole_is_dropped(server, opened):
    silent, reused = opened(server), opened(server, HEALTH)
    assert begun(reused)
    reused.sendall(b"GET /hea")
    unfinished = opened(server, request("/embed", b"{", 99))
    trickling = [
        opened(server, x) for x in (b"GET / HTTP/1.1\r\na: ", request("/embed", b" ", 9999))
    ]

    def all_dropped():
        for link in list(trickling):
            try:
                link.send(b" ")
            except OSError:
                trickling.remove(link)
        return not trickling

    wait_until(all_dropped)
    assert (rest(silent), rest(reused).count(b"HTTP/1.1")) == (b"", 1)
    assert rest(unfinished).startswith(b"HTTP/1.1 408")
    assert small(server) == 200


def test_a_client_that_hardly_reads_is_dropped(server, opened):
    stream = {"prompt": ["a"] * 2048, "max_tokens": 2, "stream": True}
    ended = metric(server, "te_request_count") + 2
    never, slowly = opened(server, request("/v1/completions", stream)), opened(server, LARGE)
    assert begun(never) and begun(slowly)
    wait_until(lambda: slowly.recv(64) and metric(server, "te_request_count") == ended)
    assert not rest(slowly).endswith(b"]]") and b"[DONE]" not in rest(never)
    assert (small(server), metric(server, "te_queue_size")) == (200, 0)


@pytest.mark.slow
def test_a_slow_client_that_keeps_going_is_served(server, opened):
    """Sending and reading each take longer than it may stall."""
    sent = request("/embed", json.dumps({"inputs": ["a"] * 2048}).encode().ljust(800_000))
    link, body = opened(server), b""
    for start in range(0, len(sent), 8000):
        link.sendall(sent[start : start + 8000])
        time.sleep(0.025)
    (reply := http.client.HTTPResponse(link)).begin()
    while part := reply.read(7000):
        body += part
        time.sleep(0.025)
    assert len(json.loads(body)) == 2048


def test_heads_and_pipelines_are_limited(server, opened):
    closing = HEALTH.replace(b"\r\n\r\n", b"\r\nconnection: close\r\n\r\n")
    assert rest(opened(server, HEALTH * 3 + closing)).count(b"200 OK") == 4
    assert rest(opened(server, HEALTH * 999 + closing)).count(b"200 OK") < 999
    assert b" 400 " in rest(opened(server, HEALTH[:-2] + b"a: b\r\n" * 200))
    with pytest.raises(ConnectionError):
        opened(server, HEALTH[:-2] + b"a: " + b"b" * 2**25)


@pytest.mark.slow
def test_idle_connections_lock_nobody_out(opened):
    few = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))"
    with serving(*BERT, "--client-timeout", 999, before=few) as server:
        reader = opened(server, LARGE)
        assert begun(reader)
        idle = []
        for _ in range(10):
            idle += [opened(server) for _ in range(30)]
            assert small(server) == 200
        assert rest(idle[0]) == b""
        (reply := http.client.HTTPResponse(reader)).begin()
        assert len(json.load(reply)) == 2048


@pytest.mark.slow
def test_unread_replies_hold_up_large_requests_but_not_small_ones():
    with client_of(MODELS / "bert") as client:
        replies = client.app.state.service.load.replies
        Claim().add(replies, replies.limit + 1)
        for path, count in (("/embed", 99), ("/embed_all", 30), ("/tokenize", 30)):
            found = [
                client.post(path, json={"inputs": ["the cat " * 4] * n}).status_code
                for n in (1, count)
            ]
            assert found == [200, 429], path


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tag", {"inputs": ["a " * 2**19] * 3}, "2,097,152 characters"),
        ("/tag", {"inputs": "." * 2**19}, "524,288 tokens"),
        ("/answer", {"question": "a " * 36, "context": "a " * 30_000}, "524,288 tokens"),
        ("/fill-mask", {"inputs": ["[MASK]" * 40] * 40, "top_k": 100}, "masks times top_k"),
        ("/embed_all", {"inputs": ["a " * 40] * 999}, "32,768 tokens"),
        ("/tokenize", {"inputs": "." * (2**18 + 1)}, "262,144 tokens"),
        ("/tokenize", {"inputs": ["a"] * 999, "prompt": "a " * 999}, "1,048,576 characters"),
        (
            "/v1/completions",
            {"prompt": ["a"] * 2048, "generation_config": {"suppress_tokens": [5] * 999}},
            "1,048,576 tokens",
        ),
        ("/embed", {"inputs": "a", "prompt": "a" * 2**15}, "prompt"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["a"] * 65}, "rank_f"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.sampled(4)
def test_what_would_take_much_memory_is_refused(path, body, cause):
    with client_of(*EVERY_TASK) as client:
        reply = client.post(path, json=body)
    assert reply.status_code in (400, 422) and cause in reply.text, reply.text[:200]


def test_the_masks_in_a_text_are_limited(monkeypatch):
    monkeypatch.setattr("graphrt.serve.extras.MOST_MASKS", 2)  # The model has few positions.
    with client_of(EVERY_TASK[5]) as client:
        replies = [client.post("/fill-mask", json={"inputs": "[MASK]" * n}) for n in (2, 3)]
    assert replies[0].status_code == 200 and "it has 3 masks" in replies[1].text


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_large_requests_at_once_take_the_memory_of_one():
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    def send(path):
        return server.call(path, {"inputs": "a b " * 60_000})[0]

    with serving("-m", EVERY_TASK[3], "--precision", "f32") as server:
        before = peak()
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(send, ["/tag", "/tokenize"] * 4)) == {200}
        assert peak() - before < 250
