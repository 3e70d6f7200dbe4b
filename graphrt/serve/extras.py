"""The route of berts.cpp, and those for the tasks that TEI lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from graphrt.errors import InputError
from graphrt.serve.admission import most_tokens
from graphrt.serve.fields import Body, Many, Text, listed, routes
from graphrt.serve.limits import (
    MOST_FILLED_TOKENS,
    MOST_FILLINGS,
    MOST_MASKS,
    MOST_WINDOWED_CHARACTERS,
    MOST_WINDOWED_TOKENS,
)
from graphrt.serve.replies import Refusal
from graphrt.serve.service import Service
from graphrt.tasks.answering import Answer
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.filling import Filling
from graphrt.tasks.runner import Split, Task
from graphrt.tasks.tagging import Entity
from graphrt.tasks.texts import Item, check_pairs

router = routes("graphrt")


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
    texts = listed(body.inputs)
    return await _in_windows(request, body, "tag", texts, texts, isinstance(body.inputs, str))


@router.post("/fill-mask", response_model=list[list[Filling]] | list[list[list[Filling]]])
@router.post("/fill_mask", include_in_schema=False)
async def fill_mask(body: Fill, request: Request) -> Response:
    """The likeliest tokens for each mask."""
    service, texts = Service.of(request), listed(body.inputs)
    service.check_count(len(texts))
    model = service.choose(body.model, "fill_mask")
    task = _counting_masks(await service.task(model, Catalogue.fill_mask, body.top_k), body.top_k)
    masks = sum(text.count(model.mask_token or "") for text in texts)
    async with service.slot(request, masks * body.top_k / MOST_FILLINGS):
        done = await service.run(request, model, task, texts, most_tokens=MOST_FILLED_TOKENS)
        return done.reply(done.results[0] if isinstance(body.inputs, str) else done.results)


@router.post("/answer", response_model=Answer | list[Answer])
async def answer(body: Ask, request: Request) -> Response:
    """The span of a context that answers a question. Either may be a list, or both."""
    sides = listed(body.question), listed(body.context)
    for side in sides:
        Service.of(request).check_count(len(side))
    count = max(map(len, sides))
    texts = [text for side in sides for text in side * (count // len(side))]
    single = isinstance(body.question, str) and isinstance(body.context, str)
    pairs = check_pairs(body.question, body.context)
    return await _in_windows(request, body, "answer", pairs, texts, single)


async def _in_windows(
    request: Request, body: Body, name: str, items: Sequence[Item], texts: list[str], single: bool
) -> Response:
    """`texts` are all those in the items."""
    service = Service.of(request)
    service.check_count(len(items))
    if sum(map(len, texts)) > MOST_WINDOWED_CHARACTERS:
        raise Refusal(
            f"this route takes {MOST_WINDOWED_CHARACTERS:,} characters at most, counting a text "
            "once for each pair that it is in; split the work"
        )
    model = service.choose(body.model, name)
    task: Task[Any] = await service.task(model, getattr(Catalogue, name))
    split: Callable[..., Split] = task.split  # It can refuse a text before making its windows.
    task = replace(task, split=functools.partial(split, most_tokens=MOST_WINDOWED_TOKENS))
    async with service.slot(request, most_tokens(texts) / MOST_WINDOWED_TOKENS):
        done = await service.run(request, model, task, items, most_tokens=MOST_WINDOWED_TOKENS)
        return done.reply(done.results[0] if single else done.results)


def _counting_masks(task: Task[Any], top_k: int) -> Task[Any]:
    """For one request. Masks are counted as they were tokenised, before anything is run."""
    counts: list[int] = []

    def split(text: str) -> Split:
        found = task.split(text)
        counts.append(count := len(found.sequences[0]["masks"]))
        if count > MOST_MASKS:
            raise InputError(f"it has {count:,} masks, and a text may have {MOST_MASKS}")
        if sum(counts) * top_k > MOST_FILLINGS:
            raise InputError(f"masks times top_k may be {MOST_FILLINGS:,} at most; split the work")
        return found

    return replace(task, split=split)
