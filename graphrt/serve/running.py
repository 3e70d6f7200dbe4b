"""Listen, run the application, and stop in bounded time."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from graphrt.errors import InputError
from graphrt.serve.connections import Connections
from graphrt.serve.limits import IDLE_SECONDS, PACE_BYTES, Limits

_OTHER_FILES = 128  # Descriptors that are kept for models, the cache and the event loop.


def bind(host: str, port: int) -> socket.socket:
    """Done before the models load, so that a taken port costs no wait. It does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", "that is no host name")
        raise InputError(f"cannot listen on {host!r}, port {port}: {why}") from None
    # Otherwise the kernel takes megabytes of each reply: they would escape the limits, and a slow
    # reader would seem to have stalled. Connections inherit this, where the system has it.
    with contextlib.suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PACE_BYTES)
    return listener


def run(app: ASGIApp, listener: socket.socket, limits: Limits) -> None:
    """Until a signal, after which the requests that were accepted have a while to finish."""
    protocol: Any = Connections(_most_connections(limits.connections), limits.client_seconds)
    config = uvicorn.Config(
        app,
        http=protocol,
        access_log=False,  # A URL can hold users' text.
        log_level="error",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
    )
    server = _Server(config, limits.shutdown_seconds)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, server.handle_exit)  # uvicorn takes SIGINT and SIGTERM.
    try:
        server.run([listener])
    finally:
        server.watchdog.cancel()


class _Server(uvicorn.Server):
    """It has nothing to save, and threads in native code cannot be cancelled; so it just exits."""

    def __init__(self, config: uvicorn.Config, seconds: float) -> None:
        super().__init__(config)
        self.watchdog = threading.Timer(seconds, self._give_up)
        self.watchdog.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
        self.watchdog.start()

    def _give_up(self) -> None:
        try:
            print("graphrt: --shutdown-timeout passed; dropping the rest", file=sys.stderr)
        finally:
            os._exit(0)


def _most_connections(wanted: int) -> int:
    """Raises the limit on open files if it can. At that limit no connection could be accepted."""
    if sys.platform == "win32":
        return wanted
    import resource

    needed = wanted + _OTHER_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (needed if x == resource.RLIM_INFINITY else min(x, needed) for x in limits)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
    return max(hard - _OTHER_FILES, hard // 2)
