"""Cohere's reranking routes, which Jina's clients can use too."""

from __future__ import annotations

import asyncio
import uuid
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from graphrt.formats.excerpts import READ_LIMIT
from graphrt.serve.replies import Refusal
from graphrt.serve.service import Body, Many, Service, Text, raw_scorer
from graphrt.serve.tei import sigmoid
from graphrt.tasks.model import Model
from graphrt.tasks.ranking import best_first
from graphrt.tasks.texts import check_text

router = APIRouter(tags=["Cohere"])


class Ranking(Body):
    query: Text
    top_n: PositiveInt | None = None


class FirstVersion(Ranking):
    documents: Many[Text | dict[str, Any]]
    return_documents: bool | None = False
    rank_fields: Many[Text] | None = None


class SecondVersion(Ranking):
    documents: Many[Text]
    max_tokens_per_doc: PositiveInt | None = None


class Result(BaseModel):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Results(BaseModel):
    id: str
    results: list[Result]


@router.post("/v1/rerank", response_model=Results)
async def rerank_v1(body: FirstVersion, request: Request) -> Response:
    """The documents, best first, with scores from 0 to 1."""
    service = Service.of(request)
    service.check_count(len(body.documents))
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_text(n, each, fields) for n, each in enumerate(body.documents)]
    shown = None
    if body.return_documents:
        shown = [_shown(n, each, fields) for n, each in enumerate(body.documents)]
    return await _ranked(request, service.choose(body.model, "score"), body, texts, shown)


@router.post("/v2/rerank", response_model=Results)
async def rerank_v2(body: SecondVersion, request: Request) -> Response:
    """The documents, best first, with scores from 0 to 1."""
    service, texts = Service.of(request), body.documents
    service.check_count(len(texts))
    model = service.choose(body.model, "score")
    if (most := body.max_tokens_per_doc) and most < model.max_length:
        texts = await asyncio.to_thread(
            lambda: [_shortened(model, x, most) for x in body.documents]
        )
    return await _ranked(request, model, body, texts, None)


async def _ranked(
    request: Request,
    model: Model,
    body: Ranking,
    texts: list[str],
    shown: list[dict[str, Any]] | None,
) -> Response:
    service = Service.of(request)
    task = await service.task(model, raw_scorer)
    done = await service.run(request, model, task, [(body.query, text) for text in texts])
    results = [
        {"index": x.index, "relevance_score": sigmoid(x.score)}
        | ({"document": shown[x.index]} if shown else {})
        for x in best_first(done.results, min(body.top_n or len(texts), len(texts)))
    ]
    return done.reply(
        {"id": str(uuid.uuid4()), "results": results, "usage": {"total_tokens": done.tokens}}
    )


def _text(number: int, document: str | dict[str, Any], fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    present = [document[name] for name in fields if name in document]
    if not present:
        raise Refusal(f"document {number} has none of the rank_fields, which are text by default")
    for text in present:
        check_text(text, f"a field of document {number}")
    return "\n".join(present)


def _shown(number: int, document: str | dict[str, Any], fields: list[str]) -> dict[str, Any]:
    """Cohere's clients expect a `text`, whichever fields were ranked."""
    if isinstance(document, str):
        return {"text": document}
    text = _text(number, document, fields if document.get("text") is None else ["text"])
    return {key: document[key] for key in fields if key in document} | {"text": text}


def _shortened(model: Model, text: str, tokens: int) -> str:
    ends = model.tasks.tokenizer.spans.find(text[:READ_LIMIT]).ends
    return text[: ends[tokens - 1]] if len(ends) > tokens else text
