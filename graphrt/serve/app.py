"""The application: its routes, and what stands before them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from graphrt import __version__
from graphrt.errors import Error, InputError
from graphrt.serve import cohere, completions, docs, extras, openai
from graphrt.serve.gate import Gate
from graphrt.serve.limits import Limits
from graphrt.serve.origins import Origins
from graphrt.serve.prompts import EmbeddingDefaults
from graphrt.serve.replies import Refusal, invalid
from graphrt.serve.service import Service
from graphrt.serve.tei import embedding, root, scoring, status, tokens
from graphrt.tasks.model import Model

_ROUTES = (embedding, openai, scoring, cohere, root, completions, extras, tokens, status, docs)


def create_app(
    models: Sequence[Model],
    key: str | None = None,
    limits: Limits | None = None,
    origins: Origins | None = None,
    defaults: EmbeddingDefaults | None = None,
) -> FastAPI:
    service = Service(models, limits or Limits(), defaults or EmbeddingDefaults())
    service.warm_up()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.scheduler.close)

    app = FastAPI(
        title="graphrt",
        version=__version__,
        openapi_url=None,  # docs.py serves it, and the page.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        lifespan=lifespan,
    )
    app.state.service, app.state.keyed = service, key is not None
    for module in _ROUTES:  # `include_router` would nest them, and each level slows every request.
        app.router.routes += module.router.routes
    for kind in (Error, Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refused)
    origins = origins or Origins()
    app.add_middleware(Gate, service=service, key=key, origins=origins)
    if origins.allowed:  # Outside the gate: preflights have no key, and pages may read refusals.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins.allowed,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after", "x-compute-tokens", "x-truncated-inputs"],
        )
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
