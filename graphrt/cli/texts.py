"""The options that say where a command's texts come from."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from graphrt.cli.options import Command, check_output, refuse_given
from graphrt.cli.streams import input_is_waiting
from graphrt.progress import note
from graphrt.tables.batch import Batch
from graphrt.tables.reading import FORMATS, PLAIN, Source, format_of
from graphrt.tasks.jobs import items_of

READING_OPTIONS = ("input_format", "columns", "batch_size")


@dataclass
class Texts:
    prompts: Sequence[str]
    files: Sequence[Path]
    format: str | None  # As the user gave it, for all the files.
    columns: Sequence[str]
    batch_size: int
    plain: str = "lines"  # How to read a file that is not a table.
    sorted: bool = False  # Whether the rows will be written in another order.
    _noted: set[str] = field(default_factory=set)

    @property
    def given(self) -> bool:
        return bool(self.prompts or self.files)

    def choose(self, *defaults: str, counts: Sequence[int] = (), hint: str = "") -> None:
        """Settle the files and the columns. `counts` are how many columns will do."""
        if not self.given and sys.stdin.isatty():
            raise click.UsageError("give texts with -p, with -f, or on standard input")
        self.files = self.files if self.given else [Path("-")]
        if self.prompts and (self.columns or self.format not in (None, "document")):
            refuse_given(("columns", "input_format"), "on -p, which is one plain text")
        formats = [source.format for source in self.sources()] or ["lines"]
        plain = [each in PLAIN for each in formats]
        if self.columns and (all(plain) or (any(plain) and len(self.columns) > 1)):
            raise click.UsageError("plain text has no columns; for a table, give --input-format")
        if any(plain) and len(defaults) > 1:
            raise click.UsageError(
                f"give {hint}, or a table with {' and '.join(defaults)} columns"
                + ", and its --input-format" * bool(self.files and not self.format)
            )
        self.columns, counts = self.columns or defaults, counts or [len(defaults)]
        if len(self.columns) not in counts:
            times = " or ".join(("once", "twice")[count - 1] for count in counts)
            raise click.UsageError(f"give --column {times} here")

    def sources(self) -> Iterator[Source]:
        counter, moved = itertools.count(), self.sorted or len(self.files) > 1
        for file in self.files:
            form = self.format or ("parquet" if _is_folder(file) else format_of(file))
            assumed = not self.format and form == "lines"
            how = (self.plain if assumed else form, self.columns, self.batch_size, self.note)
            yield Source(file, *how, assumed and file.suffix.lower() != ".txt", moved, counter)

    @property
    def rereadable(self) -> bool:
        return all(source.rereadable for source in self.sources())

    def batches(self, ahead: bool = False) -> Iterator[Batch]:
        """`ahead` of the work, pipes are left out, since they can be read only once."""
        for start in range(0, len(self.prompts), self.batch_size):
            batch = Batch("text {}")
            for index, text in enumerate(self.prompts[start : start + self.batch_size], start):
                batch.add(index + 1, {self.columns[0]: text}, self.columns)
                batch.indices.append(index)
            yield batch
        for source in self.sources():
            if source.rereadable or not ahead:
                yield from source.batches()

    def all(self) -> list[str | tuple[str, ...]] | None:
        """Every text or pair at once; None if there is no -p or -f."""
        if not self.given:
            refuse_given(READING_OPTIONS, "without -f")
            if input_is_waiting():
                note("standard input was not read; to use it, give -f -")
            return None
        self.choose("text", counts=(1, 2))
        return [item for batch in self.batches() for item in items_of(batch)]

    def note(self, message: str) -> None:
        if message not in self._noted:  # A file is read twice.
            self._noted.add(message)
            note(message)


def _is_folder(file: Path) -> bool:
    return str(file) != "-" and file.is_dir()


def with_texts(
    otherwise: str = "standard input", batch_size: int = 1024
) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @click.option("-p", "--prompt", "prompts", multiple=True, help="A text. May be repeated.")
        @click.option(
            "-f",
            "--file",
            "files",
            multiple=True,
            type=click.Path(exists=True, allow_dash=True, path_type=Path),
            help="UTF-8 text, .jsonl, .csv, .tsv or .parquet. May be repeated.  "
            f"[default: {otherwise}]",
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
            "--batch-size", type=click.IntRange(1), default=batch_size, help="Rows read at a time."
        )
        @functools.wraps(command)
        def run(prompts: tuple[str, ...], files: tuple[Path, ...], **rest: Any) -> None:
            if prompts and files:
                raise click.UsageError("give -p or -f, not both")
            for file in () if prompts else files or [Path("-")]:
                if _is_folder(file) and not rest.get("on_ray"):
                    raise click.UsageError(
                        f"{file} is a folder; only --ray reads one, of Parquet files"
                    )
                check_output(rest.get("output"), file)
            command(texts=Texts(prompts, files, *map(rest.pop, READING_OPTIONS)), **rest)
            # Asked last, when a slow writer has had the most time. It is no error, since a
            # script's own input may be meant for a later command.
            seems_a_prefix = "prompt" in rest and any(x.endswith(": ") for x in prompts)
            if prompts and (input_is_waiting() or (seems_a_prefix and not sys.stdin.isatty())):
                advice = "; to put a text before each line, give --prefix" * ("prompt" in rest)
                note(f"standard input was not read, as -p/--prompt gives the text itself{advice}")

        return run

    return decorate
