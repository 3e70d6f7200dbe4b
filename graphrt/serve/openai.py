"""OpenAI's routes."""

from __future__ import annotations

import base64
from typing import Any, ClassVar, Literal

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.fields import Body, Many, Text, listed, routes
from graphrt.serve.prompts import Prompted
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.service import Service, public_name
from graphrt.tasks.model import Model

router = routes("OpenAI")


class EmbeddingRequest(Prompted, Body):
    harmless = ("user",)
    hints: ClassVar = {"inputs": "that is for /embed; here it is input"}

    input: Text | Many[Text] | Many[int] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = None


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[str, int]


@router.post("/v1/embeddings", response_model=Embeddings)
@router.post("/embeddings", include_in_schema=False)
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    """A unit vector for each text."""
    service, texts = Service.of(request), listed(body.input)
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(
            "these are token ids, and OpenAI's mean nothing to this model; send texts "
            "(in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)",
            param="input",
        )
    model = service.choose(body.model, "embed")
    task = await service.task(model, *service.embedding(model, body, True, body.dimensions))
    done = await service.run(request, model, task, texts)
    vectors = done.results
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector).decode() for vector in vectors]
    return done.reply(
        {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(vectors)
            ],
            "model": public_name(model),
            "usage": {"prompt_tokens": done.tokens, "total_tokens": done.tokens},
        }
    )


@router.get("/v1/models")
async def models(request: Request) -> Response:
    """The names that a request's `model` may have."""
    return reply({"object": "list", "data": [*map(_card, Service.of(request).models.values())]})


@router.get("/v1/models/{name:path}")
async def one_model(name: str, request: Request) -> Response:
    return reply(_card(Service.of(request).choose(name)))


def _card(model: Model) -> dict[str, Any]:
    return {"id": public_name(model), "object": "model", "created": 0, "owned_by": "graphrt"}
