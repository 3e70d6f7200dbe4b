"""Writing files so that a failure harms nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphrt.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[Path]:
    """A draft to write to. It takes the place of `path` only if the block ends without an error.

    Its permissions are `mode`, or else those of the file that it replaces.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # A device or a pipe is written to, not replaced.
            return
        final = Path(path).resolve()
        if mode is None:
            mode = final.stat().st_mode if final.exists() else 0o666
        draft = final.with_name(f".{final.name:.100}.{os.urandom(6).hex()}")
        draft.touch(mode & 0o777, exist_ok=False)
        try:
            yield draft
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
