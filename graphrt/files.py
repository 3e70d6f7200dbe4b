"""Writing files so that a failure harms nothing."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphrt.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write to. It takes the place of `path` only if the block ends without an error."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # A device or a pipe is written to, not replaced.
            return
        final = Path(path).resolve()
        with tempfile.TemporaryDirectory(prefix=".graphrt-", dir=final.parent) as folder:
            yield (draft := Path(folder, final.name))
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
