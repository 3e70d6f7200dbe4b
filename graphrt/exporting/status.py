"""How exported code fails: it leaves a message for its thread, and returns a status."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from graphrt.simd.hosted import Code
from graphrt.simd.values import Pointer, Value

MESSAGE_BYTES = 1024


class Status(IntEnum):
    """The header lists these. Programs hold their numbers, so new ones go last."""

    OK = 0
    BAD_ARGUMENT = 1
    BAD_TEXT = 2
    BAD_IDS = 3
    BAD_WEIGHTS = 4
    WRONG_CPU = 5
    NO_MEMORY = 6
    NO_TOKENIZER = 7
    NOT_FINITE = 8


def message(k: Code) -> Pointer:
    return k.thread_local("message", MESSAGE_BYTES, "u8")


def fail(k: Code, status: Status, text: str, *details: Any) -> None:
    """Return from the function. `text` is a format for printf, so it must hold no user's words."""
    k.c("snprintf", message(k), MESSAGE_BYTES, text, *details)
    k.leave(status)


def refuse(k: Code, condition: Value, status: Status, text: str, *details: Any) -> None:
    with k.when(condition, rarely=True):
        fail(k, status, text, *details)


def refuse_null(k: Code, **pointers: Pointer) -> None:
    for name, pointer in pointers.items():
        refuse(k, pointer.address.equals(0), Status.BAD_ARGUMENT, f"{name} is a null pointer")


def attempt(k: Code, status: Value) -> None:
    """Return another function's status, if it failed."""
    with k.when(status.differs(Status.OK), rarely=True):
        k.leave(status)
