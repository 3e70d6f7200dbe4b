"""Deadlines and size limits for each connection, which uvicorn does not have."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from graphrt.serve.limits import (
    HEAD_BYTES,
    IDLE_SECONDS,
    MOST_HEADERS,
    MOST_PIPELINED,
    PIPELINED_BYTES,
)


class Connections:
    """All of a server's connections. Calling it makes the protocol for a new one."""

    def __init__(self, most: int, client_seconds: float) -> None:
        self.most, self.client_seconds = most, client_seconds
        # Those that wait for their client, the longest first, and what will drop each.
        self.deadlines: dict[Connection, asyncio.TimerHandle] = {}

    def __call__(self, **uvicorns: Any) -> Connection:
        return Connection(self, **uvicorns)

    def make_room(self) -> None:
        """Refusing the newcomer would let idle connections lock everyone else out."""
        next(each for each in self.deadlines if not each.admitted).drop()


class Connection(HttpToolsProtocol):
    """It has a deadline while a request's head is due, and while its client is slow to read.

    The gate times bodies, since it can answer with a 408.
    """

    def __init__(self, group: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._group, self._head_bytes = group, 0
        self._unanswered = deque[RequestResponseCycle]()

    @property
    def admitted(self) -> bool:
        """Whether it has a request that counts towards the limit of those in progress."""
        return bool(self._unanswered) and "claim" in self._unanswered[0].scope

    def drop(self) -> None:
        self._abandon()
        self.transport.abort()  # `close` would wait for the client to read.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(self._group.client_seconds)
        if len(self.connections) > self._group.most:
            self._group.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES or (self.pipeline and self._too_far_ahead()):
            self.drop()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._unanswered:
            self._set_deadline(self._group.client_seconds)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MOST_HEADERS:
            raise ValueError("too many headers")  # uvicorn answers with a 400.
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = 0
        self._unanswered.append(self.cycle)
        if not self.flow.write_paused:
            self._clear_deadline()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        self._await_client()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_client()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._await_client()

    def _abandon(self) -> None:
        self._clear_deadline()
        self.connections.discard(self)
        while self._unanswered:  # uvicorn tells only the last of pipelined requests.
            cycle = self._unanswered.pop()
            cycle.disconnected = True
            cycle.message_event.set()

    def _await_client(self) -> None:
        if self.flow.write_paused or self.transport.is_closing():
            self._set_deadline(self._group.client_seconds)
        elif self._unanswered:
            self._clear_deadline()
        else:
            self._set_deadline(max(IDLE_SECONDS, self._group.client_seconds))

    def _set_deadline(self, seconds: float) -> None:
        self._clear_deadline()
        self._group.deadlines[self] = self.loop.call_later(seconds, self.drop)

    def _clear_deadline(self) -> None:
        if timer := self._group.deadlines.pop(self, None):
            timer.cancel()

    def _too_far_ahead(self) -> bool:
        waiting = sum(len(cycle.body) for cycle, _ in self.pipeline)
        return len(self.pipeline) > MOST_PIPELINED or waiting > PIPELINED_BYTES
