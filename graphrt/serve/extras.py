"""The route of berts.cpp, and those for the tasks that TEI lacks."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.limits import LONGEST_WINDOWED, MOST_LISTED_TOKENS, MOST_WINDOWED
from graphrt.serve.replies import Refusal
from graphrt.serve.service import Body, Many, Service, Text, listed
from graphrt.tasks.answering import Answer
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.filling import Filling
from graphrt.tasks.tagging import Entity
from graphrt.tasks.texts import check_pairs

router = APIRouter(tags=["graphrt"])


class Classify(Body):
    input: Text


class Probabilities(BaseModel):
    result: str = Field(examples=["[0.000100,0.999900]"])


class Texts(Body):
    inputs: Text | Many[Text]


class Fill(Texts):
    top_k: Annotated[int, Field(ge=1, le=100)] = 5


class Ask(Body):
    question: Text | Many[Text]
    context: Text | Many[Text]


@router.post("/classify", response_model=Probabilities)
async def classify(body: Classify, request: Request) -> Response:
    """Each label's probability, in the labels' order, as a string that holds JSON."""
    service = Service.of(request)
    model = service.choose(body.model, "classify")
    task = await service.task(model, Catalogue.classify, False)
    done = await service.run(request, model, task, [body.input])
    scores = ",".join(f"{score:.6f}" for score in done.results[0].scores.values())
    return done.reply({"result": f"[{scores}]"})


@router.post("/tag", response_model=list[Entity] | list[list[Entity]])
async def tag(body: Texts, request: Request) -> Response:
    """The entities in a text of any length, or in each of several."""
    _check_windowed(listed(body.inputs))
    return await _each(request, body, body.inputs, "tag")


@router.post("/fill-mask", response_model=list[list[Filling]] | list[list[list[Filling]]])
@router.post("/fill_mask", include_in_schema=False)
async def fill_mask(body: Fill, request: Request) -> Response:
    """The likeliest tokens for each mask."""
    return await _each(
        request, body, body.inputs, "fill_mask", body.top_k, most_tokens=MOST_LISTED_TOKENS
    )


@router.post("/answer", response_model=Answer | list[Answer])
async def answer(body: Ask, request: Request) -> Response:
    """The span of a context that answers a question. Either may be a list, or both."""
    sides = listed(body.question), listed(body.context)
    for side in sides:
        Service.of(request).check_count(len(side))
    count = max(map(len, sides))
    _check_windowed([text for side in sides for text in side * (count // len(side))])
    pairs = check_pairs(body.question, body.context)
    single = isinstance(body.question, str) and isinstance(body.context, str)
    return await _each(request, body, pairs[0] if single else pairs, "answer")


async def _each(
    request: Request, body: Body, given: Any, name: str, *options: Any, **rules: Any
) -> Response:
    """One item gives one result, and a list gives a list."""
    service, many = Service.of(request), isinstance(given, list)
    model = service.choose(body.model, name)
    task = await service.task(model, getattr(Catalogue, name), *options)
    done = await service.run(request, model, task, given if many else [given], **rules)
    return done.reply(done.results if many else done.results[0])


def _check_windowed(texts: list[str]) -> None:
    if max(map(len, texts), default=0) > LONGEST_WINDOWED or sum(map(len, texts)) > MOST_WINDOWED:
        raise Refusal(
            f"a text may have {LONGEST_WINDOWED:,} characters here, and all {MOST_WINDOWED:,}; "
            "split the work"
        )
