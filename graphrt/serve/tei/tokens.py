"""TEI's routes between texts and token ids."""

from __future__ import annotations

import asyncio
import itertools
from array import array
from typing import Annotated, Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.admission import most_tokens
from graphrt.serve.fields import Many, Text, listed, routes
from graphrt.serve.limits import (
    MOST_IDS,
    MOST_LISTED_CHARACTERS,
    MOST_LISTED_TOKENS,
)
from graphrt.serve.prompts import Prompted
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.service import Service
from graphrt.serve.tei.requests import Hosted
from graphrt.tasks.model import Model

router = routes("text-embeddings-inference")
Ids = Annotated[Many[int], Field(min_length=1, max_length=MOST_IDS)]


class Tokenize(Prompted, Hosted):
    inputs: Text | Many[Text]
    add_special_tokens: bool = True


class Decode(Hosted):
    ids: Ids | Many[Ids]
    skip_special_tokens: bool = True


class Token(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None = Field(description="In UTF-8 bytes.")
    stop: int | None


@router.post("/tokenize", response_model=list[list[Token]])
async def tokenize(body: Tokenize, request: Request) -> Response:
    """All the tokens of each text, with none cut."""
    service, texts = Service.of(request), listed(body.inputs)
    service.check_count(len(texts))
    model = service.choose(body.model)
    prefix = service.prefix(model, body)
    if (size := sum(len(prefix) + len(text) for text in texts)) > MOST_LISTED_CHARACTERS:
        raise Refusal(
            f"this route takes {MOST_LISTED_CHARACTERS:,} characters at most; send fewer", 422
        )
    texts = [prefix + text for text in texts]

    def listing() -> Response:
        # Counting goes piece by piece, and takes a tenth of the memory that listing does.
        if size > MOST_LISTED_TOKENS // 16:
            counts = (len(model.tasks.tokenizer.spans.find(text).ids) for text in texts)
            if any(total > MOST_LISTED_TOKENS for total in itertools.accumulate(counts)):
                raise Refusal(f"this route takes {MOST_LISTED_TOKENS:,} tokens at most; send fewer")
        return reply([_tokens(model, text, body.add_special_tokens) for text in texts])

    async with service.slot(request, most_tokens(texts) / MOST_LISTED_TOKENS):
        return await asyncio.to_thread(listing)


@router.post("/decode", response_model=list[str])
async def decode(body: Decode, request: Request) -> Response:
    """The text of each run of ids."""
    service, runs = Service.of(request), listed(body.ids)
    service.check_count(len(runs))
    model = service.choose(body.model)
    async with service.slot(request, sum(map(len, runs)) / service.limits.values):
        return await asyncio.to_thread(
            lambda: reply([decoded(model, ids, body.skip_special_tokens) for ids in runs])
        )


def decoded(model: Model, ids: list[int], skip_special: bool = True) -> str:
    check_ids(model, ids)
    return str(model.blueprint.pipeline.backend.decode(ids, skip_special))


def check_ids(model: Model, ids: list[int]) -> None:
    size = model.tasks.tokenizer.vocabulary_size
    if not 0 <= min(ids) <= max(ids) < size:
        raise Refusal(f"token ids must be from 0 to {size - 1}")


def _tokens(model: Model, text: str, add_special: bool) -> list[dict[str, Any]]:
    backend = model.blueprint.pipeline.backend
    (found,) = backend.encode_batch([text], add_special_tokens=add_special)
    places = array("q", itertools.accumulate((len(x.encode()) for x in text), initial=0))
    facts = zip(found.ids, found.special_tokens_mask, found.offsets, strict=True)
    return [
        {"id": n, "text": backend.id_to_token(n), "special": True, "start": None, "stop": None}
        if special
        else {"id": n, "text": text[a:b], "special": False, "start": places[a], "stop": places[b]}
        for n, special, (a, b) in facts
    ]
