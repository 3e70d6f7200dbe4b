"""Rows from lines of text, JSON Lines, CSV, TSV or Parquet. A fault is reported with its place."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrt.errors import InputError, sketch
from graphrt.tables import delimited
from graphrt.tables.batch import Batch, Row, import_parquet

FORMATS = ("lines", "document", "jsonl", "csv", "tsv", "tabs", "parquet")
PLAIN = FORMATS[:2]
BY_SUFFIX = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet",
}  # fmt: skip
UNREAD = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".zst", ".pdf", ".docx", ".npy")
_BATCH_CHARACTERS = 2**17  # A second or two of work.


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) in UNREAD:
        raise InputError(f"cannot read {suffix} files; save {path.name} as CSV or as plain text")
    return BY_SUFFIX.get(suffix, "lines")


@dataclass
class Source:
    """A file, or standard input if `path` is "-". Plain text becomes the first of the `columns`."""

    path: Path
    format: str
    columns: Sequence[str]
    batch_size: int
    note: Callable[[str], None]

    @property
    def name(self) -> str:
        return "standard input" if str(self.path) == "-" else str(self.path)

    @property
    def rereadable(self) -> bool:
        return str(self.path) != "-" and self.path.is_file()

    def batches(self) -> Iterator[Batch]:
        return self._parquet() if self.format == "parquet" else self._text()

    def lines(self) -> Iterator[str]:
        """All of them, blank ones too."""
        with self._open() as file:
            yield from (line.rstrip("\r\n") for line in self._lines(file))

    def _text(self) -> Iterator[Batch]:
        unit, blank = f"line {{}} of {self.name}", 0
        batch, characters = Batch(unit), 0
        with self._open() as file:
            for number, row in self._rows(self._lines(file)):
                if not row:
                    blank += 1
                    continue
                batch.add(number, row, self.columns)
                characters += sum(map(len, batch.texts[-1]))
                if len(batch.rows) >= self.batch_size or characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = Batch(unit), 0
        if batch.rows:
            yield batch
        if blank:
            self.note(f"{self.name} has {blank:,} blank {'rows' if blank > 1 else 'row'}, left out")

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        data = sys.stdin.buffer if str(self.path) == "-" else self.path.open("rb")
        with io.TextIOWrapper(data, "utf-8-sig", "surrogateescape", newline="") as file:
            yield file

    def _lines(self, file: io.TextIOWrapper) -> Iterator[str]:
        for number, line in enumerate(file, 1):
            try:
                line.isascii() or line.encode()
            except UnicodeEncodeError:
                raise InputError(
                    f"line {number} of {self.name} is not UTF-8; save the file as UTF-8"
                ) from None
            yield line

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[int, Row]]:
        """A blank row is an empty dict."""
        if self.format == "document":
            yield 1, {self.columns[0]: io.StringIO("".join(lines), newline=None).read()}
        elif self.format == "lines":
            for number, line in enumerate(lines, 1):
                yield number, {self.columns[0]: line.rstrip("\r\n")} if line.strip() else {}
        elif self.format == "jsonl":
            for number, line in enumerate(lines, 1):
                yield number, self._object(number, line) if line.strip() else {}
        else:
            yield from delimited.read_rows(lines, self.name, self.columns, self.format, self.note)

    def _object(self, number: int, line: str) -> Row:
        place = f"line {number} of {self.name}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", error)
            raise InputError(f"{place} is not JSON ({why}); give one object to a line") from None
        if isinstance(value, str):
            return {self.columns[0]: value}
        if not isinstance(value, dict) or not value:
            raise InputError(f"{place} is {sketch(value)}; give one object of fields to a line")
        return value

    def _parquet(self) -> Iterator[Batch]:
        arrow, number = import_parquet(), 0
        if not self.rereadable:
            raise InputError("Parquet is read from its end, so it must be a file and not a pipe")
        try:
            with arrow.parquet.ParquetFile(
                self.path, buffer_size=1 << 20, pre_buffer=False
            ) as file:
                if len(set(file.schema_arrow.names)) < len(file.schema_arrow.names):
                    raise InputError(f"{self.name} has two columns of one name; rename one")
                for part in file.iter_batches(self.batch_size, use_threads=False):
                    batch = Batch(f"row {{}} of {self.name}", arrow=part)
                    columns = [_plain(arrow, column) for column in part.columns]
                    for cells in zip(*columns, strict=True):
                        number += 1
                        batch.add(
                            number, dict(zip(part.schema.names, cells, strict=True)), self.columns
                        )
                    yield batch
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"cannot read {self.name} as Parquet: {error}") from None


def _plain(arrow: Any, column: Any) -> list[Any]:
    if arrow.types.is_temporal(column.type):  # Python's own types would drop nanoseconds.
        column = column.cast("string")
    return list(column.to_pylist())
