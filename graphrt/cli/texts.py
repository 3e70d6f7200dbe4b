"""The options that say where a command's texts come from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from graphrt.cli.options import Command, check_output
from graphrt.tables.batch import Batch
from graphrt.tables.reading import FORMATS, PLAIN, Source, format_of
from graphrt.tasks.jobs import items_of


@dataclass
class Texts:
    prompts: Sequence[str]
    file: Path | None
    format: str | None
    columns: Sequence[str]
    batch_size: int
    _noted: set[str] = field(default_factory=set)

    @property
    def given(self) -> bool:
        return bool(self.prompts or self.file)

    def choose(self, *defaults: str, counts: Sequence[int] = (), hint: str = "") -> None:
        """Settle the format and the columns. `counts` are how many columns will do."""
        if not self.given and sys.stdin.isatty():
            raise click.UsageError("give texts with -p, with -f, or on standard input")
        self.file = None if self.prompts else self.file or Path("-")
        self.format = "lines" if self.file is None else self.format or format_of(self.file)
        if self.format in PLAIN and self.columns:
            raise click.UsageError("plain text has no columns; for a table, give --input-format")
        if self.format in PLAIN and len(defaults) > 1:
            raise click.UsageError(f"give {hint}, or a table with {' and '.join(defaults)} columns")
        self.columns, counts = self.columns or defaults, counts or [len(defaults)]
        if len(self.columns) not in counts:
            times = " or ".join(("once", "twice")[count - 1] for count in counts)
            raise click.UsageError(f"give --column {times} here")

    @property
    def rereadable(self) -> bool:
        return self.file is None or self._source().rereadable

    def batches(self) -> Iterator[Batch]:
        if self.file is not None:
            return self._source().batches()
        rows = [{self.columns[0]: text} for text in self.prompts]
        numbers, texts = list(range(1, len(rows) + 1)), [(text,) for text in self.prompts]
        return iter([Batch("text {}", numbers, rows, list(texts))])

    def all(self) -> list[str | tuple[str, ...]] | None:
        """Every text or pair at once; None if there is no -p or -f."""
        if not self.given:
            return None
        self.choose("text", counts=(1, 2))
        return [item for batch in self.batches() for item in items_of(batch)]

    def note(self, message: str) -> None:
        if message not in self._noted:  # A file is read twice.
            self._noted.add(message)
            click.echo(f"graphrt: {message}", err=True)

    def _source(self) -> Source:
        assert self.file and self.format
        return Source(self.file, self.format, self.columns, self.batch_size, self.note)


def with_texts(otherwise: str = "standard input") -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @click.option("-p", "--prompt", "prompts", multiple=True, help="A text. May be repeated.")
        @click.option(
            "-f",
            "--file",
            type=click.Path(exists=True, allow_dash=True, path_type=Path),
            help=f"UTF-8 text, .jsonl, .csv, .tsv or .parquet.  [default: {otherwise}]",
        )
        @click.option(
            "--column", "columns", multiple=True, help="A table's texts; twice for pairs."
        )
        @click.option(
            "--input-format",
            type=click.Choice(FORMATS),
            help="In place of what the suffix says. A document is one text; tabs has no quoting.",
        )
        @click.option(
            "--batch-size", type=click.IntRange(1), default=1024, help="Rows read at a time."
        )
        @functools.wraps(command)
        def run(prompts: tuple[str, ...], file: Path | None, **rest: Any) -> None:
            if prompts and file:
                raise click.UsageError("give -p or -f, not both")
            if file and file.is_dir() and not rest.get("on_ray"):
                raise click.UsageError(
                    f"{file} is a folder; only --ray reads one, of Parquet files"
                )
            check_output(rest.get("output"), None if prompts else file or "-")
            how = (rest.pop(name) for name in ("input_format", "columns", "batch_size"))
            command(texts=Texts(prompts, file, *how), **rest)

        return run

    return decorate
