"""The page at /docs. It needs no other host, and its examples suit the models that are served."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.fields import routes
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.service import Service, public_name
from graphrt.tasks.model import Model

router = routes("Documentation")
_SCRIPT, _STYLE, _ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"
_TYPES = {_SCRIPT: "text/javascript", _STYLE: "text/css", _ICON: "image/png"}


@router.get("/docs", include_in_schema=False)
async def page() -> Response:
    # The addresses are relative, for a proxy that puts the server under a path.
    return get_swagger_ui_html(
        title="graphrt",
        openapi_url="openapi.json",
        swagger_js_url=f"docs/{_SCRIPT}",
        swagger_css_url=f"docs/{_STYLE}",
        swagger_favicon_url=f"docs/{_ICON}",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


@router.get("/docs/{name}", include_in_schema=False)
async def asset(name: str) -> Response:
    if name not in _TYPES:
        raise Refusal("Not Found", 404)
    return Response(_read(name), media_type=_TYPES[name])


@functools.cache
def _read(name: str) -> bytes:
    """All downloads share one copy."""
    return (resources.files("fastapi_swagger.resources") / name).read_bytes()


@router.get("/openapi.json", include_in_schema=False)
async def schema(request: Request) -> Response:
    """FastAPI's own OpenAPI document, with examples."""
    document, service = request.app.openapi(), Service.of(request)
    document["servers"] = [{"url": "."}]
    for path, example in _examples(service).items():
        body = document["paths"][path]["post"]["requestBody"]
        body["content"]["application/json"]["example"] = example
    (name,) = document["paths"]["/v1/models/{name}"]["get"]["parameters"]
    name["example"] = next(iter(service.models))
    if request.app.state.keyed:  # For the page's Authorize button.
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return reply(document)


def _examples(service: Service) -> dict[str, dict[str, Any]]:
    text, query, texts = "Ada lives in Paris.", "Where is Ada?", ["In Paris.", "It is late."]
    mask = service.choose(None, "fill_mask").mask_token or "[MASK]"
    models = service.models.values()
    usual = max(models, key=lambda x: x.task in ("embed", "classify"))
    chatty = max(models, key=_has_chat_template)
    return {
        "/": {"inputs": text, "model": public_name(usual)},
        "/embed": {"inputs": texts},
        "/embed_all": {"inputs": text},
        "/similarity": {"inputs": {"source_sentence": query, "sentences": texts}},
        "/predict": {"inputs": text},
        "/rerank": {"query": query, "texts": texts},
        "/tokenize": {"inputs": text},
        "/decode": {"ids": [10, 11, 12]},
        "/v1/embeddings": {"input": texts},
        "/v1/completions": {"prompt": text, "max_tokens": 16},
        "/v1/chat/completions": {
            "messages": [{"role": "user", "content": query}],
            "max_tokens": 16,
            "model": public_name(chatty),
        },
        "/v1/rerank": {"query": query, "documents": texts},
        "/v2/rerank": {"query": query, "documents": texts},
        "/classify": {"input": text},
        "/tag": {"inputs": text},
        "/fill-mask": {"inputs": f"Ada lives in {mask}."},
        "/answer": {"question": query, "context": text},
    }


def _has_chat_template(model: Model) -> bool:
    generation = model.blueprint.usage.generation
    return bool(generation and generation.chat_template)
