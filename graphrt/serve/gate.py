"""What every request passes first: the key, the limits, and a net under the routes."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import logging
import time
import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphrt.serve.limits import BODY_SECONDS, Limits
from graphrt.serve.metrics import Metrics
from graphrt.serve.replies import Refusal

_OPEN = {"/", "/health", "/ping", "/metrics", "/docs", "/openapi.json"}  # For GET.
_JSON = (b"content-type", b"application/json")


class Gate:
    def __init__(self, app: ASGIApp, key: str | None, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._key = None if key is None else _digest(key.encode())
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, posted = time.perf_counter(), 0, scope["method"] == "POST"

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if posted or scope["path"] not in _OPEN:
                self._check_key(scope)
            await (self._admit if posted else self._app)(scope, receive, noting)
        except Refusal as refusal:
            await refusal.reply(scope["path"])(scope, receive, noting)
        except Exception as error:  # Its message may quote the request, so that is left out.
            where = "".join(traceback.format_tb(error.__traceback__))
            logging.getLogger("graphrt").error("%s, at\n%s", type(error).__name__, where)
            if not status:
                await Refusal("an internal error", 500).reply(scope["path"])(scope, receive, noting)
        if posted:
            self._metrics.request(status, time.perf_counter() - began)
        return None

    def _check_key(self, scope: Scope) -> None:
        if self._key is not None:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(_digest(given), self._key) or scheme.lower() != b"bearer":
                raise Refusal("give the server's API key, as Authorization: Bearer KEY", 401)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, parts, size = self._limits, list[bytes](), 0
        headers = [header for header in scope["headers"] if header[0] != _JSON[0]]
        self._check_size(int(dict(headers).get(b"content-length", 0)))
        if self._requests >= limits.requests:
            raise Refusal(f"{limits.requests:,} requests are in progress; try again soon", 429)
        self._requests += 1
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    parts.append((message := await receive()).get("body", b""))
                    size, self._bytes = size + len(parts[-1]), self._bytes + len(parts[-1])
                    self._check_size(size)
                    if self._bytes > limits.held_bytes:
                        raise Refusal("too many large requests are in progress; try again", 429)
                    if not message.get("more_body"):
                        break
            whole = [{**message, "body": b"".join(parts)}]
            parts.clear()
            _check_values(whole[0]["body"], limits)

            async def replay() -> Message:
                return whole.pop() if whole else await receive()

            # Every route takes JSON, whatever `curl -d` calls it.
            await self._app({**scope, "headers": [*headers, _JSON]}, replay, send)
        except TimeoutError:
            raise Refusal(f"the body did not arrive within {BODY_SECONDS} seconds", 408) from None
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(f"the body is over the limit, {self._limits.body_bytes:,} bytes", 413)


def _check_values(body: bytes, limits: Limits) -> None:
    """Parsing holds up every other request, and costs by the value, where bytes are cheap."""
    most = limits.values
    if len(body) > 2 * most:
        between = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most)
        structure = b"".join(between[::2])
        if len(between) > 2 * most or sum(map(structure.count, (b",", b"[", b"{"))) > most:
            raise Refusal(f"the body has over {most:,} values; send fewer inputs or ids", 422)


def _digest(key: bytes) -> bytes:
    """So that comparing takes the same time for a key of any length."""
    return hashlib.sha256(key).digest()
