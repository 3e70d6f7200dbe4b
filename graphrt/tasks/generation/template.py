"""A checkpoint's chat template, rendered as transformers renders it. It cannot reach Python."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jinja2.ext import Extension, loopcontrols

from graphrt.errors import InputError, ModelError, sketch
from graphrt.tasks.generation.sandbox import BUDGET, Budget, Sandbox, metered
from graphrt.tasks.texts import check_text

# These keys of a message are part of what it says.
_BESIDE_CONTENT = ("tool_calls", "function_call", "audio", "images")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return metered(
        sandbox,
        template,
        {
            "raise_exception": _refuse,
            "strftime_now": time.strftime,
            "tools": None,
            "documents": None,
        },
    )


def render(
    template: str,
    messages: Any,
    tokens: Mapping[str, str | None],
    check: Callable[[str], None] = lambda _: None,
) -> str:
    """The conversation so far, up to where the assistant's reply begins.

    `check` is shown the content of each message.
    """
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a text or a list of dicts, not {sketch(messages)}")
    messages = [_message(each, f"message {n}", template) for n, each in enumerate(messages)]
    for each in messages:
        check(each["content"] or "")
    try:
        size = len(str(messages))
        budget = Budget(2**20 + 16 * size + 64 * len(messages) ** 2, longest=2**24 + 16 * size)
        given = {**tokens, "messages": messages, "add_generation_prompt": True, BUDGET: budget}
        text = str(_compiled(template).render(given))
    except InputError:
        raise
    except Exception as error:
        raise ModelError(
            f"the model's chat template failed: {type(error).__name__}: {error}"
        ) from None
    check_text(text, "the conversation")  # Any key of a message may have reached it.
    return text


def _message(message: Any, name: str, template: str) -> dict[str, Any]:
    """With all its keys, and its content as one text."""
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be a dict, not {sketch(message)}")
    check_text(message.get("role"), f"the role of {name}")
    for key in _BESIDE_CONTENT:
        if message.get(key) and key not in template:
            raise InputError(
                f"{name} has {key}, which the model's chat template never reads; "
                "put what it says in the content"
            )
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_part(part, name) for part in content)
    if content is None and message["role"] == "assistant":
        # Some templates know a tool call by its lack of content. Others would print "None".
        return {**message, "content": None if message.get("tool_calls") else ""}
    check_text(content, f"the content of {name}")
    return {**message, "content": content}


def _part(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(f"only text can be part of the content of {name}, not {sketch(part)}")
