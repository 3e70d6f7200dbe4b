"""The application, and running it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Sequence
from importlib import metadata
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from graphrt.errors import Error, InputError
from graphrt.serve import cohere, completions, extras, openai, tei
from graphrt.serve.gate import Gate
from graphrt.serve.limits import Limits
from graphrt.serve.replies import Refusal, invalid
from graphrt.serve.service import Service
from graphrt.tasks.model import Model

_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "A refusal with its cause, in the form of the route's protocol."}
}


def create_app(
    models: Sequence[Model], key: str | None = None, limits: Limits | None = None
) -> FastAPI:
    service = Service(models, limits or Limits())
    service.warm_up()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.scheduler.close)

    app = FastAPI(
        title="graphrt",
        version=metadata.version("graphrt"),
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        lifespan=lifespan,
    )
    app.state.service = service
    for module in (tei, openai, completions, cohere, extras):
        app.include_router(module.router, responses=_REFUSALS)
    for kind in (Error, Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refused)
    app.add_middleware(Gate, key=key, limits=service.limits, metrics=service.metrics)
    if key is not None:  # For the page's Authorize button.
        schema = app.openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return app


async def _refused(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case Refusal():
            return error.reply(path)
        case RequestValidationError():
            return invalid(error.errors()).reply(path)
        case HTTPException():
            status = None if error.status_code == 400 else error.status_code
            return Refusal(error.detail, status).reply(path, error.headers)
    message = Service.of(request).public(str(error))
    return Refusal(message, None if isinstance(error, InputError) else 424).reply(path)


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
    return listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that were accepted are finished."""
    # A URL can hold users' text, so there is no access log. Idle connections outlast the minute
    # for which clients and load balancers reuse them.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="error",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=75,
    )
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
