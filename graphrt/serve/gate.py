"""What every request passes first: who may ask, the limits, and a net under the routes."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import logging
import time
import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphrt.serve.admission import Claim
from graphrt.serve.limits import PACE_BYTES, VALUE_BYTES, Limits
from graphrt.serve.origins import Origins, is_open
from graphrt.serve.replies import CLIENT_LEFT, Refusal
from graphrt.serve.service import Service

_JSON = (b"content-type", b"application/json")


class Gate:
    def __init__(self, app: ASGIApp, service: Service, key: str | None, origins: Origins) -> None:
        self._app, self._origins = app, origins
        self._limits, self._load, self._metrics = service.limits, service.load, service.metrics
        self._key = None if key is None else _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, posted = time.perf_counter(), 0, scope["method"] == "POST"
        claim, headers = Claim(), dict(scope["headers"])

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if len(message.get("body", b"")) <= PACE_BYTES:
                return await send(message)
            if posted:
                claim.add(self._load.replies, len(message["body"]))
            await _send_in_pieces(message, send)
            return claim.release(self._load.replies)

        try:
            self._check_access(scope, headers)
            if posted:
                if b"upgrade" in headers:  # uvicorn's parser drops the body of such a request.
                    raise Refusal("this server speaks only HTTP/1.1; send no Upgrade header", 400)
                self._check_size(int(headers.get(b"content-length", 0)))
                claim.take(self._load.requests, 1)
                scope["claim"] = claim
                await self._admit(scope, claim, receive, sending)
            else:
                await self._app(scope, receive, sending)
        except Refusal as refusal:
            await refusal.reply(scope["path"])(scope, receive, sending)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # Its message may quote the request, so that is left out.
            where = "".join(traceback.format_tb(error.__traceback__))
            logging.getLogger("graphrt").error("%s, at\n%s", type(error).__name__, where)
            if not status:
                failure = Refusal("an internal error", 500)
                await failure.reply(scope["path"])(scope, receive, sending)
        finally:
            claim.close()
        if posted:
            self._metrics.request(status, time.perf_counter() - began)
        return None

    def _check_access(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        if self._key is None:
            origin = headers[b"origin"].decode("latin-1") if b"origin" in headers else None
            self._origins.check(origin, headers.get(b"host", b"").decode("latin-1"))
        elif scope["method"] == "POST" or not is_open(scope["path"]):
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(_digest(given), self._key) or scheme.lower() != b"bearer":
                raise Refusal("give the server's API key, as Authorization: Bearer KEY", 401)

    async def _admit(self, scope: Scope, claim: Claim, receive: Receive, send: Send) -> None:
        body = await self._read(claim, receive)
        claim.take(self._load.bodies, VALUE_BYTES * _count_values(body, self._limits))
        whole = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return whole.pop() if whole else await receive()

        # Every route takes JSON, whatever `curl -d` calls it.
        headers = [header for header in scope["headers"] if header[0] != _JSON[0]]
        await self._app({**scope, "headers": [*headers, _JSON]}, replay, send)

    async def _read(self, claim: Claim, receive: Receive) -> bytes:
        body, seconds, due = bytearray(), self._limits.client_seconds, PACE_BYTES
        try:
            async with asyncio.timeout(seconds) as deadline:
                while (message := await receive())["type"] == "http.request":
                    body += (part := message.get("body", b""))
                    self._check_size(len(body))
                    claim.take(self._load.bodies, len(part))
                    if not message.get("more_body"):
                        return bytes(body)
                    if len(body) >= due:
                        due = len(body) + PACE_BYTES
                        deadline.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            raise Refusal(
                f"the body came too slowly: under {PACE_BYTES:,} bytes in {seconds:g} seconds", 408
            ) from None
        raise Refusal("the client left", CLIENT_LEFT)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(f"the body is over the limit, {self._limits.body_bytes:,} bytes", 413)


async def _send_in_pieces(message: Message, send: Send) -> None:
    """Each waits for the client to read those before it, so the request counts until then."""
    body = message["body"]
    for start in range(0, len(body), PACE_BYTES):
        more = start + PACE_BYTES < len(body) or message.get("more_body", False)
        await send({**message, "body": body[start : start + PACE_BYTES], "more_body": more})


def _count_values(body: bytes, limits: Limits) -> int:
    """Or a few more. Parsing holds up every other request, and costs by the value, not the byte."""
    most, structure, strings = limits.values, body, 0
    if len(body) > 2 * most:
        between = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most)
        structure, strings = b"".join(between[::2]), len(between) // 2
    count = max(strings + 1, sum(map(structure.count, (b",", b"[", b"{"))))
    if count > most and structure is not body:
        raise Refusal(f"the body has over {most:,} values; send fewer inputs or ids", 422)
    return min(count, most)


def _digest(key: bytes) -> bytes:
    """So that comparing takes the same time for a key of any length."""
    return hashlib.sha256(key).digest()
