"""A real `graphrt serve` on loopback, for as long as a block lasts."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from types import SimpleNamespace


@contextlib.contextmanager
def serving(*arguments, **environment):
    command = [sys.executable, "-m", "graphrt", "serve", "--port", "0", *map(str, arguments)]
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
