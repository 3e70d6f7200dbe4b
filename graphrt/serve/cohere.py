"""Cohere's reranking routes, which Jina's clients can use too."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from graphrt.formats.excerpts import READ_LIMIT
from graphrt.serve.fields import Body, Many, Text, routes
from graphrt.serve.replies import Refusal, quoted
from graphrt.serve.service import Service, raw_scorer
from graphrt.serve.tei.scoring import sigmoid
from graphrt.tasks.model import Model
from graphrt.tasks.ranking import best_first
from graphrt.tasks.texts import check_text

router = routes("Cohere")
Document = str | dict[str, Any]


class Ranking(Body):
    harmless = ("priority",)
    neutral: ClassVar = {"relevant_spans": ({"mode": "disabled"},)}
    hints: ClassVar = {"texts": "that is for /rerank; here it is documents"}

    query: Text
    top_n: PositiveInt | None = None
    return_documents: bool = False
    max_tokens_per_doc: PositiveInt | None = None
    max_chunks_per_doc: PositiveInt | None = Field(
        None, description="A long document is cut to one chunk; asking for more then is refused."
    )


class FirstVersion(Ranking):
    documents: Many[Text | dict[str, Any]]
    rank_fields: Annotated[Many[Text], Field(max_length=64)] | None = None


class SecondVersion(Ranking):
    documents: Many[Text]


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
    return await _ranked(request, body, body.documents, body.rank_fields or ["text"])


@router.post("/v2/rerank", response_model=Results)
async def rerank_v2(body: SecondVersion, request: Request) -> Response:
    """The documents, best first, with scores from 0 to 1."""
    return await _ranked(request, body, body.documents, ["text"])


async def _ranked(
    request: Request, body: Ranking, documents: Sequence[Document], fields: list[str]
) -> Response:
    service, fields = Service.of(request), list(dict.fromkeys(fields))
    service.check_count(len(documents))
    objects = [{"text": x} if isinstance(x, str) else x for x in documents]
    whole = texts = [_text(n, each, fields) for n, each in enumerate(objects)]
    if absent := [name for name in fields if not any(name in each for each in objects)]:
        raise Refusal(f"rank_fields: no document has the field {quoted(absent[0])}")
    shown = [_shown(n, x, fields) for n, x in enumerate(objects)] if body.return_documents else []

    model = service.choose(body.model, "score")
    task = await service.task(model, raw_scorer)
    if (most := body.max_tokens_per_doc) and most < model.max_length:
        async with service.slot(request, sum(map(len, whole)) / service.limits.body_bytes):
            texts = await asyncio.to_thread(lambda: [_shortened(model, x, most) for x in whole])
    done = await service.run(request, model, task, [(body.query, text) for text in texts])
    if done.cut and (body.max_chunks_per_doc or 1) > 1:
        raise Refusal(
            f"max_chunks_per_doc: a document is longer than one chunk, {model.max_length} tokens "
            "with the query, and only its first can be scored; split it, or set this to 1"
        )
    results = [
        {"index": x.index, "relevance_score": sigmoid(x.score)}
        | ({"document": shown[x.index]} if shown else {})
        for x in best_first(done.results, min(body.top_n or len(texts), len(texts)))
    ]
    return done.reply(
        {"id": str(uuid.uuid4()), "results": results, "usage": {"total_tokens": done.tokens}}
    )


def _text(number: int, document: dict[str, Any], fields: list[str]) -> str:
    present = [document[name] for name in fields if name in document]
    if not present:
        raise Refusal(f"document {number} has none of the rank_fields, which are text by default")
    for text in present:
        check_text(text, f"a field of document {number}")
    return "\n".join(present)


def _shown(number: int, document: dict[str, Any], fields: list[str]) -> dict[str, Any]:
    """Cohere's clients expect a `text`, whichever fields were ranked."""
    text = _text(number, document, fields if document.get("text") is None else ["text"])
    return {key: document[key] for key in fields if key in document} | {"text": text}


def _shortened(model: Model, text: str, tokens: int) -> str:
    ends = model.tasks.tokenizer.spans.find(text[:READ_LIMIT]).ends
    return text[: ends[tokens - 1]] if len(ends) > tokens else text
