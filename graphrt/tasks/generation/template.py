"""A checkpoint's chat template, rendered as transformers renders it. It cannot reach Python."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from graphrt.errors import InputError, ModelError, sketch
from graphrt.tasks.texts import check_text

_LONGEST_REPEAT = 2**20


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = (abs(x) if isinstance(x, int | float) else len(x) for x in (left, right))
        if operator == "**" or next(sizes) * next(sizes) > _LONGEST_REPEAT:
            raise SecurityError("it asks for too much memory")
        return super().call_binop(context, operator, left, right)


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
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox.from_string(
        template,
        {
            "raise_exception": _refuse,
            "strftime_now": time.strftime,
            "tools": None,
            "documents": None,
        },
    )


def render(template: str, messages: Any, tokens: Mapping[str, str | None]) -> str:
    """The conversation so far, up to where the assistant's reply begins."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a text or a list of dicts, not {sketch(messages)}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InputError(f"message {number} must be a dict, not {sketch(message)}")
        for key in ("role", "content"):
            check_text(message.get(key), f"the {key} of message {number}")
    try:
        return str(
            _compiled(template).render(messages=messages, add_generation_prompt=True, **tokens)
        )
    except InputError:
        raise
    except Exception as error:
        raise ModelError(
            f"the model's chat template failed: {type(error).__name__}: {error}"
        ) from None
