"""Rows from lines of text, JSON Lines, CSV, TSV or Parquet. A fault is reported with its place."""

from __future__ import annotations

import io
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphrt.errors import InputError, sketch
from graphrt.tables import delimited, lookalikes, metadata
from graphrt.tables.batch import Batch, Row, import_parquet, match_columns, no_such_columns

FORMATS = ("lines", "document", "jsonl", "csv", "tsv", "tabs", "parquet")
PLAIN = FORMATS[:2]
BY_SUFFIX = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet",
}  # fmt: skip
UNREAD = (
    ".xlsx", ".xls", ".ods", ".gz", ".bz2", ".xz", ".zip", ".zst", ".pdf", ".docx", ".npy",
    ".feather", ".arrow", ".pkl", ".pickle", ".h5", ".safetensors", ".pt", ".sqlite",
)  # fmt: skip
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
    assumed: bool = False  # Whether the format is plain text only because nothing named another.
    moved: bool = False  # Whether the rows will be sorted, or joined to others.
    counter: Iterator[int] = field(default_factory=itertools.count)  # Of rows, over all files.

    @property
    def name(self) -> str:
        return "standard input" if str(self.path) == "-" else str(self.path)

    @property
    def rereadable(self) -> bool:
        return str(self.path) != "-" and self.path.is_file()

    def batches(self) -> Iterator[Batch]:
        """A table with no rows gives one empty batch, for its columns."""
        return self._parquet() if self.format == "parquet" else self._text()

    def lines(self) -> Iterator[str]:
        """All of them, blank ones too."""
        with self._open() as file:
            lines = self._lines(file)
            top = list(itertools.islice(lines, 3))
            if not self.rereadable and lookalikes.is_json(top):
                raise InputError(f"{self.name} looks like JSON; give plain text, or a .txt file")
            yield from (line.rstrip("\r\n") for line in itertools.chain(top, lines))

    def _text(self) -> Iterator[Batch]:
        unit, header, blank, filled = f"line {{}} of {self.name}", list[str](), 0, 0
        batch, characters = Batch(unit, header=header), 0
        with self._open() as file:
            lines = self._refusing_tables(self._lines(file)) if self.assumed else self._lines(file)
            for (number, row), index in zip(self._rows(lines, header), self.counter, strict=False):
                if not row:
                    blank += 1
                    continue
                filled += 1
                batch.add(number, row, self.columns)
                batch.indices.append(index)
                characters += sum(map(len, batch.texts[-1]))
                if len(batch.rows) >= self.batch_size or characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = Batch(unit, header=header), 0
        if batch.rows or (header and not filled):
            yield batch
        if blank:
            self.note(f"{self.name} has {blank:,} blank {'rows' if blank > 1 else 'row'}, left out")

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with (
            nullcontext(sys.stdin.buffer) if str(self.path) == "-" else self.path.open("rb") as data
        ):
            file = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape", newline="")
            try:
                yield file
            except OSError as error:
                raise InputError(f"cannot read {self.name}: {error.strerror or error}") from None
            finally:
                if not data.closed:
                    file.detach()  # Or it would close standard input.

    def _refusing_tables(self, lines: Iterator[str]) -> Iterator[str]:
        top, filled = list[str](), list[str]()
        needed = lookalikes.LINES_NEEDED
        if self.format == "lines" and not self.rereadable:
            needed = min(needed, self.batch_size)  # Its writer may be waiting for their answers.
        for line in lines:
            top.append(line)
            filled += [line.rstrip("\r\n")] if line.strip() else []
            if len(filled) == needed or len(line) >= _BATCH_CHARACTERS:
                break
        if found := lookalikes.table_format(filled, titled=self.format == "lines"):
            raise InputError(
                f"{self.name} looks like {'JSON' if found == 'jsonl' else 'a table'}; "
                f"give --input-format {found}, or --input-format {self.format} if it is plain text"
            )
        return itertools.chain(top, lines)

    def _lines(self, file: io.TextIOWrapper) -> Iterator[str]:
        for number, line in enumerate(file, 1):
            try:
                line.isascii() or line.encode()
            except UnicodeEncodeError:
                raise InputError(
                    f"line {number} of {self.name} is not UTF-8; save the file as UTF-8"
                ) from None
            yield line

    def _rows(self, lines: Iterator[str], header: list[str]) -> Iterator[tuple[int, Row]]:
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
            yield from delimited.read_rows(
                lines, self.name, self.columns, self.format, self.note, header
            )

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
        arrow = import_parquet()
        if not self.rereadable:
            raise InputError("Parquet is read from its end, so it must be a file and not a pipe")
        try:
            with arrow.parquet.ParquetFile(
                self.path, buffer_size=1 << 20, pre_buffer=False
            ) as file:
                yield from self._parquet_batches(arrow, file)
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"cannot read {self.name} as Parquet: {error}") from None

    def _parquet_batches(self, arrow: Any, file: Any) -> Iterator[Batch]:
        schema, count, done = file.schema_arrow, file.metadata.num_rows, 0
        if len(set(schema.names)) < len(schema.names):
            raise InputError(f"{self.name} has two columns of one name; rename one")
        if match_columns(self.columns, schema.names) is None:
            raise no_such_columns(self.name, self.columns, schema.names)
        index, labels = metadata.range_index(schema, count) or (None, None)
        parts = file.iter_batches(self.batch_size, use_threads=False)
        for part in parts if count else [arrow.RecordBatch.from_pylist([], schema)]:
            if labels is not None and (index is not None or self.moved):
                part = metadata.with_index(arrow, part, index, labels[done : done + len(part)])
            # An index with no name is not data, and only Parquet has a place for it.
            names = schema.names if index is None else part.schema.names
            batch = Batch(f"row {{}} of {self.name}", arrow=part, header=names)
            for cells in zip(*(_plain(arrow, part[name]) for name in names), strict=True):
                batch.add(done := done + 1, dict(zip(names, cells, strict=True)), self.columns)
                batch.indices.append(next(self.counter))
            yield batch


def _plain(arrow: Any, column: Any) -> list[Any]:
    if arrow.types.is_duration(column.type):  # Arrow spells it as a bare count.
        return [x and f"{x} {column.type.unit}" for x in column.cast("string").to_pylist()]
    if arrow.types.is_temporal(column.type):  # Python's own types would drop nanoseconds.
        column = column.cast("string")
    return list(column.to_pylist())
