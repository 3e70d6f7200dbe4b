"""Which line of a builder made a node, or caused an error."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from graphrt.errors import PACKAGE, Error, GraphError

P = ParamSpec("P")
T = TypeVar("T")

_VOCABULARY = tuple(f"{PACKAGE}{folder}{os.sep}" for folder in ("graph", "ops", "blocks"))


def caller() -> str:
    """The file and line that called into the ops and blocks."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_VOCABULARY):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def brief(origin: str) -> str:
    """Without its folders, which are nobody's business once a graph is shared."""
    return Path(origin).name


def source_line(origin: str) -> str:
    """Empty for a loaded graph: a file must not choose what is read from this machine."""
    file, _, line = origin.rpartition(":")
    return linecache.getline(file, int(line)).strip() if Path(file).is_absolute() else ""


def locate(error: Error, who: str, operands: Iterable[Any]) -> Error:
    """The error, led by the call that caused it and that call's place, unless it has them."""
    if not error.origin:
        error.origin = caller()
        error.args = (f"{who}({', '.join(_types(operands))}) at {error.origin}: {error}",)
    return error


def _types(operands: Iterable[Any]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, list | tuple):
            yield from _types(operand)
        elif hasattr(type(operand), "named"):  # A tensor; its module imports this one.
            yield str(operand.type)


def located(function: Callable[P, T]) -> Callable[P, T]:
    """For functions that builders call: their errors name them, the shapes and the line."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise locate(error, function.__name__, [*args, *kwargs.values()]) from None

    return call


@contextmanager
def blaming(who: str) -> Iterator[None]:
    """Turn what a user's code raises into an error that names its file and line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and error.origin:
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
        origin = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        if isinstance(error, Error) and not (origin or isinstance(error, GraphError)):
            raise
        what = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        kind = type(error) if isinstance(error, Error) else GraphError
        blamed = kind(f"{who} failed{origin and ' at '}{origin}: {what}")
        blamed.origin = origin
        raise blamed from error


def _is_users(file: str) -> bool:
    """Not graphrt's, Python's own, or that of a library that it calls on a user's behalf."""
    folders = set(Path(file).parts)
    standard = file.startswith(str(Path(os.__file__).parent)) and "site-packages" not in folders
    ours = file.startswith((PACKAGE, "<frozen", "<string>"))
    return not (ours or standard or folders & {"numpy", "llvmlite"})
