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
        draft = _draft_of(final)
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


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty draft to fill. It becomes `path`, which must not hold anything, when it is whole."""
    final = Path(path).absolute()
    draft = _draft_of(final)
    try:
        draft.mkdir()
        yield draft
        draft.rename(final)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def updating(folder: Path) -> Iterator[Path]:
    """An empty draft to fill. Its files then replace those of their names in `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as draft:
            yield Path(draft)
            files = list(Path(draft).iterdir())
            if taken := [file.name for file in files if (folder / file.name).is_dir()]:
                raise InputError(f"cannot write {folder / taken[0]}: it is a folder")
            for file in files:
                file.replace(folder / file.name)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from None


def _draft_of(final: Path) -> Path:
    return final.with_name(f".{final.name:.100}.{os.urandom(6).hex()}")
