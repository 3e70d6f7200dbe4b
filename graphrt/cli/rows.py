"""Where a command's rows of results go, and which row an error is about."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from graphrt.cli.options import check_suffix
from graphrt.errors import Error
from graphrt.tables.batch import Batch
from graphrt.tables.writing import WRITERS, JsonWriter, TextWriter, Writer


def choose_writer(output: Path | None, as_json: bool, vectors: bool) -> type[Writer]:
    check_suffix(output, *(suffix for suffix in WRITERS if vectors or suffix != ".npy"))
    kind = WRITERS.get(output.suffix.lower() if output else "")
    if output and as_json and kind not in (None, JsonWriter):
        raise click.UsageError(f"--json cannot be written to a {output.suffix} file")
    return kind or (JsonWriter if as_json else TextWriter)


@contextmanager
def placing(batch: Batch) -> Iterator[None]:
    """A model counts items within a batch; the user needs the line of the file."""
    try:
        yield
    except Error as error:
        message = re.sub(r"\bitem (\d+)", lambda n: batch.place(int(n[1])), str(error), count=1)
        raise type(error)(message) from None
