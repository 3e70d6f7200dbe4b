"""Everything that a user can cause. Each message says what was wrong and what to do."""

import os
import reprlib
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

PACKAGE = f"{Path(__file__).parent}{os.sep}"
_BRIEF = reprlib.Repr()
_BRIEF.maxother = 200


class Error(Exception):
    """The base of all graphrt errors."""

    origin = ""  # The file and line of the builder that caused it, if one did.


class GraphError(Error):
    """A graph was built wrongly, or a saved one cannot be read."""


class InputError(Error):
    """A text, array or option cannot be used."""


class NoMemoryError(InputError):
    """A job needs more than is free just now."""


class ModelError(Error):
    """A model cannot be found or read, or cannot do what was asked."""


class TruncationWarning(UserWarning):
    """Some texts were longer than the model's limit, and were cut."""

    def __init__(self, cut: int, total: int, limit: int) -> None:
        super().__init__(cut, total, limit)
        self.cut, self.total, self.limit = cut, total, limit

    def __str__(self) -> str:
        return f"cut {self.cut} of {self.total} texts to max_length, {self.limit} tokens"


class ContextWarning(UserWarning):
    """Generating stopped because the context was full."""


class UnusedWeightsWarning(UserWarning):
    """A user's builder does not read some of a checkpoint's tensors."""


def warn(warning: Warning) -> None:
    """Warn from the line at which the user called graphrt."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = next(depth for depth, file in enumerate(files) if not file.startswith(PACKAGE))
    with suppress(ValueError):  # The standard error is closed.
        warnings.warn(warning, stacklevel=inside + 1)


def sketch(thing: object) -> str:
    """Enough of an unwanted value for a one-line message."""
    return f"{type(thing).__name__} {' '.join(_BRIEF.repr(thing).split())}"
