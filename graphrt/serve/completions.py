"""OpenAI's routes for generating text."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from graphrt.errors import Error
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.service import CLIENT_LEFT, Body, Many, Service, Text, listed, public_name
from graphrt.tasks.generation.completion import Completion

router = APIRouter(tags=["OpenAI"])


def _only(*neutral: object) -> AfterValidator:
    """What is not done is refused, so that it is not silently missing."""

    def check(value: object) -> object:
        if value is not None and not any(
            value == x and (value is False) == (x is False) for x in neutral
        ):
            raise ValueError("this is not supported")
        return value

    return AfterValidator(check)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generating(Body):
    max_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Text | Annotated[Many[Text], Field(max_length=64)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[Any, _only(1)] = None
    best_of: Annotated[Any, _only(1)] = None
    top_k: Annotated[Any, _only()] = None
    min_p: Annotated[Any, _only(0)] = None
    repetition_penalty: Annotated[Any, _only()] = None
    presence_penalty: Annotated[Any, _only(0)] = None
    frequency_penalty: Annotated[Any, _only(0)] = None
    logit_bias: Annotated[Any, _only({})] = None
    logprobs: Annotated[Any, _only(False)] = None


class Continue(Generating):
    prompt: Text | Many[Text] | Many[int] | Many[Many[int]]
    max_tokens: PositiveInt | None = 16
    echo: Annotated[Any, _only(False)] = None
    suffix: Annotated[Any, _only("")] = None


class Part(BaseModel):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    role: Text
    content: Text | Many[Part]
    tool_calls: Annotated[Any, _only([])] = None
    function_call: Annotated[Any, _only()] = None


class Format(BaseModel):
    type: Literal["text"]


class Chat(Generating):
    messages: Many[Message]
    max_completion_tokens: PositiveInt | None = None
    tools: Annotated[Any, _only([])] = None
    functions: Annotated[Any, _only([])] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    function_call: Annotated[Any, _only("none", "auto")] = None
    web_search_options: Annotated[Any, _only()] = None
    top_logprobs: Annotated[Any, _only(0)] = None
    modalities: Annotated[Any, _only(["text"])] = None
    response_format: Format | None = None


@router.post("/v1/completions")
async def completions(body: Continue, request: Request) -> Response:
    """The text that follows each prompt."""
    return await _answer(request, body, listed(body.prompt), body.max_tokens, chat=False)


@router.post("/v1/chat/completions")
async def chat_completions(body: Chat, request: Request) -> Response:
    """The assistant's next message."""
    messages = [
        {
            "role": "system" if each.role == "developer" else each.role,
            "content": each.content
            if isinstance(each.content, str)
            else "".join(x.text for x in each.content),
        }
        for each in body.messages
    ]
    return await _answer(
        request, body, [messages], body.max_completion_tokens or body.max_tokens, chat=True
    )


async def _answer(
    request: Request, body: Generating, prompts: Sequence[Any], most: int | None, chat: bool
) -> Response:
    service = Service.of(request)
    service.check_count(len(prompts))
    model = service.choose(body.model, "generate")
    options = (most, body.temperature, body.top_p, body.stop, body.seed)
    begun = await asyncio.to_thread(
        lambda: [model.generator.complete(x, *options, chat=chat) for x in prompts]
    )
    kind = (
        ("chat.completion.chunk" if body.stream else "chat.completion")
        if chat
        else "text_completion"
    )
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": public_name(model),
    }

    def choice(number: int, text: str, reason: str) -> dict[str, Any]:
        why = reason.replace("context", "length") or None
        said = {"delta" if body.stream else "message": {"role": "assistant", "content": text}}
        return {"index": number, "finish_reason": why, "logprobs": None} | (
            said if chat else {"text": text}
        )

    async def events() -> AsyncIterator[bytes]:
        opened = False
        try:
            async with contextlib.aclosing(service.stepper.steps(begun)) as steps:
                async for step in steps:
                    if step[1] or step[2]:
                        said = choice(*step)
                        if opened:  # Clients join the deltas' fields.
                            said.get("delta", {}).pop("role", None)
                        opened = True
                        yield _event(head | {"choices": [said]})
        except Error as error:
            yield _event({"error": {"message": service.public(str(error)), "type": "server_error"}})
        if body.stream_options and body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": _usage(begun)})
        yield b"data: [DONE]\n\n"

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    async with contextlib.aclosing(service.stepper.steps(begun)) as steps:
        async for _ in steps:
            if await request.is_disconnected():
                raise Refusal("the client left", CLIENT_LEFT)
    choices = [choice(number, each.text, each.reason) for number, each in enumerate(begun)]
    return reply(head | {"choices": choices, "usage": _usage(begun)})


def _usage(begun: Sequence[Completion]) -> dict[str, int]:
    read, written = sum(x.prompt_tokens for x in begun), sum(len(x.tokens) for x in begun)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"
