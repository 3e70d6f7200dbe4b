"""OpenAI's routes for generating text."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from types import EllipsisType
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from graphrt.errors import Error
from graphrt.serve.admission import Claim
from graphrt.serve.fields import Body, Fields, Many, Text, listed, routes
from graphrt.serve.limits import MOST_GENERATION_TOKENS, VALUE_BYTES
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.service import Service, public_name, unless_left
from graphrt.tasks.generation.completion import Completion
from graphrt.tasks.model import Model

router = routes("OpenAI")
Most = int | EllipsisType | None  # Tokens to write. None is no limit, and ... the model's own.


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)

    include_usage: bool = False


class Generating(Body):
    harmless = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "parallel_tool_calls",
    )
    neutral: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }

    max_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    generation_config: dict[str, Any] | None = Field(
        None, description="Overrides for the checkpoint's generation_config.json."
    )
    seed: int | None = None
    stop: Text | Annotated[Many[Text], Field(max_length=64)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    def overrides(self) -> dict[str, Any]:
        own = self.model_dump(include={"top_k", "min_p", "repetition_penalty"}, exclude_none=True)
        config = self.generation_config or {}
        if twice := [name for name in own if config.get(name, own[name]) != own[name]]:
            raise Refusal(f"{twice[0]} is also in generation_config; give one", param=twice[0])
        return config | own


class Continue(Generating):
    prompt: Text | Many[Text] | Many[int] | Many[Many[int]]


class Part(Fields):
    harmless = ("prompt_cache_breakpoint", "cache_control")

    type: Literal["text"]
    text: Text


class Message(Fields):
    harmless = ("annotations",)  # Clients send a reply's message back as it came.
    neutral: ClassVar = {"tool_calls": ([],)}

    role: Text
    content: Text | Many[Part] | None = None
    name: Text | None = None
    tool_call_id: Text | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class Chat(Generating):
    messages: Many[Message]
    max_completion_tokens: PositiveInt | None = None


@router.post("/v1/completions")
async def completions(body: Continue, request: Request) -> Response:
    """The text that follows each prompt."""
    most = body.max_tokens if "max_tokens" in body.model_fields_set else ...
    return await _answer(request, body, listed(body.prompt), most, chat=False)


@router.post("/v1/chat/completions")
async def chat_completions(body: Chat, request: Request) -> Response:
    """The assistant's next message."""
    most = body.max_completion_tokens or body.max_tokens
    if body.max_tokens not in (None, most):
        raise Refusal("give max_tokens or max_completion_tokens, not both", param="max_tokens")
    messages = [each.for_template() for each in body.messages]
    return await _answer(request, body, [messages], most or ..., chat=True)


async def _answer(
    request: Request, body: Generating, prompts: Sequence[Any], most: Most, chat: bool
) -> Response:
    service = Service.of(request)
    service.check_count(len(prompts))
    service.enqueue(request, len(prompts))
    model = service.choose(body.model, "generate")
    async with service.slot(request, len(await request.body()) / MOST_GENERATION_TOKENS):
        begun, values = await asyncio.to_thread(_begin, model, body, prompts, most, chat)
    Claim.of(request).take(service.load.bodies, VALUE_BYTES * values)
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

    async def finish() -> None:
        async for _ in service.stepper.steps(begun):
            pass

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    await unless_left(request, finish())
    choices = [choice(number, each.text, each.reason) for number, each in enumerate(begun)]
    return reply(head | {"choices": choices, "usage": _usage(begun)})


def _begin(
    model: Model, body: Generating, prompts: Sequence[Any], most: Most, chat: bool
) -> tuple[list[Completion], int]:
    """With the number of values that they hold: each has its prompt and a copy of the overrides."""
    options, overrides = (
        (most, body.temperature, body.top_p, body.stop, body.seed),
        body.overrides(),
    )
    begun, held, to_write, copied = list[Completion](), 0, 0, len(repr(overrides)) // 2
    for prompt in prompts:
        each = model.generator.complete(
            prompt, *options, False, overrides, chat=chat, default_tokens=None if chat else 16
        )
        begun.append(each)
        held += each.prompt_tokens + copied
        to_write += int(min(each.most, model.max_length))
        if held + to_write > max(MOST_GENERATION_TOKENS, 3 * model.max_length):
            raise Refusal(
                "the prompts, with max_tokens and generation_config for each, are over "
                f"{MOST_GENERATION_TOKENS:,} tokens; split the work"
            )
    return begun, held


def _usage(begun: Sequence[Completion]) -> dict[str, int]:
    read, written = sum(x.prompt_tokens for x in begun), sum(len(x.tokens) for x in begun)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(data: Any) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"
