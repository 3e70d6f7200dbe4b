"""Each row with its results, as plain text, JSON Lines, CSV, Parquet or one array."""

from __future__ import annotations

import base64
import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import orjson

from graphrt.errors import InputError
from graphrt.tables import metadata
from graphrt.tables.batch import Batch, Row, import_parquet

# By name, a column with an entry for each row. Vectors are one array.
Results = Mapping[str, Any]
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


class Writer:
    """`example` is a row of results with no empty lists, which shows their names and types."""

    seeks = False  # Whether it goes back over what it wrote, which a stream does not allow.

    def __init__(self, file: IO[bytes], example: Row, note: Callable[[str], None]) -> None:
        self.file, self.example, self.note = file, example, note
        self.columns: dict[str, str] = {}  # The input's, and what each is called here.
        self._taken = set(example)
        self.started = False

    def expect(self, batch: Batch) -> None:
        """Learn of a batch's columns. This comes before writing it, or before writing any."""
        for index, row in enumerate(batch.rows):
            if not row.keys() <= self.columns.keys():
                self._learn(row, batch.place(index))
        self._learn(batch.header, batch.place(0) if batch.rows else "a header")

    def _learn(self, names: Collection[str], place: str) -> None:
        for name in names:
            if name not in self.columns:
                self.columns[name] = self._admit(name, names, place)

    def _admit(self, name: str, row: Collection[str], place: str) -> str:
        free = free_name(name, self._taken, row)
        self._taken.add(free)
        if free != name:
            self.note(f"the input's column {name!r} is kept as {free!r}")
        return free

    def write(self, batch: Batch, results: Results) -> None:
        self._write(batch, results)
        self.started = True
        self.file.flush()

    def _write(self, batch: Batch, results: Results) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Make the file whole."""

    def _joined(self, batch: Batch, results: Results) -> Iterator[Row]:
        for index, row in enumerate(batch.rows):
            own = {self.columns[name]: value for name, value in row.items()}
            yield own | {name: column[index] for name, column in results.items()}

    def _put(self, text: str) -> None:
        self.file.write(text.encode(errors="backslashreplace"))  # JSON can spell lone surrogates.


class FixedColumns(Writer):
    def _admit(self, name: str, row: Collection[str], place: str) -> str:
        if self.started:
            raise InputError(
                f"{place} has a new field {name!r}, after the columns were written; "
                "read from a file and not a pipe, or write JSON Lines"
            )
        return super()._admit(name, row, place)


class TextWriter(Writer):
    """A line for each row, which `show` makes of its results and its "texts"."""

    show: Callable[[Row], str]

    def expect(self, batch: Batch) -> None:
        pass

    def _write(self, batch: Batch, results: Results) -> None:
        columns = {"texts": batch.texts, **results}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        self._put("".join(f"{self.show(row)}\n" for row in rows))


class JsonWriter(Writer):
    def _write(self, batch: Batch, results: Results) -> None:
        for row in self._joined(batch, results):
            fields = (f"{as_json(name)}: {as_json(value)}" for name, value in row.items())
            self._put(f"{{{', '.join(fields)}}}\n")


class CsvWriter(FixedColumns):
    delimiter = ","

    def _write(self, batch: Batch, results: Results) -> None:
        names = [*self.columns.values(), *self.example]
        rows = [[row.get(name) for name in names] for row in self._joined(batch, results)]
        self._put_rows(rows if self.started else [names, *rows])

    def _put_rows(self, rows: Sequence[Sequence[Any]]) -> None:
        writer = csv.writer(
            text := io.StringIO(), delimiter=self.delimiter, quoting=csv.QUOTE_NONNUMERIC
        )
        writer.writerows(map(_cell, row) for row in rows)
        self._put(text.getvalue())


class TsvWriter(CsvWriter):
    delimiter = "\t"


class ArrayWriter(Writer):
    """A .npy file. Its header has room for the number of rows to grow."""

    seeks, shape = True, (0, 0)

    def expect(self, batch: Batch) -> None:
        pass

    def _write(self, batch: Batch, results: Results) -> None:
        (vectors,) = results.values()
        self.shape = self.shape[0] + len(vectors), vectors.shape[1]
        if not self.started:
            self.finish()
        self.file.write(vectors.tobytes())

    def finish(self) -> None:
        self.file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(self.file, header)


class ParquetWriter(FixedColumns):
    def __init__(self, file: IO[bytes], example: Row, note: Callable[[str], None]) -> None:
        super().__init__(file, example, note)
        self._arrow = import_parquet()
        self._schema = self._arrow.schema([])
        self._sources: list[Any] = []  # The schemas that were read; empty if not Parquet's.
        self._writer: Any = None

    def expect(self, batch: Batch) -> None:
        super().expect(batch)
        if (source := batch.schema) is not None:
            self._learn(source.names, "a file")
        source = self._arrow.schema([]) if source is None else source
        if not any(source.equals(each, check_metadata=True) for each in self._sources):
            self._sources.append(source)
        with self._fitting(batch):
            schemas = [self._schema, self._table(batch).schema]
            schema = self._arrow.unify_schemas(schemas, promote_options="permissive")
            for index, field in enumerate(schema if len(self._schema) else ()):
                if not all(field.name in each.names for each in schemas):
                    schema = schema.set(index, field.with_nullable(True))
            if self.started and schema != self._schema:
                raise ValueError("a column's type changed after it was written")
        self._schema = schema

    def _write(self, batch: Batch, results: Results) -> None:
        arrow = self._arrow
        with self._fitting(batch):
            table = self._table(batch, self._schema)
            table = with_results(table, self.columns, results, self.example, self._sources)
            self._writer = self._writer or arrow.parquet.ParquetWriter(self.file, table.schema)
            self._writer.write_table(table)

    def finish(self) -> None:
        if self._writer:
            self._writer.close()

    def _table(self, batch: Batch, schema: Any = None) -> Any:
        """With `schema`, the columns that the batch lacks are null."""
        arrow = self._arrow
        if batch.arrow is not None:
            table = arrow.table(batch.arrow)
        elif batch.header:
            strings = arrow.schema(dict.fromkeys(batch.header, "string"))
            table = arrow.Table.from_pylist(batch.rows, strings)
        else:
            columns = {name: [row.get(name) for row in batch.rows] for name in self.columns}
            for name, cells in columns.items():
                if _mixes_booleans(cells):  # Arrow would make 1.0 of true.
                    raise ValueError(f"{name!r} has both numbers and booleans")
            return arrow.table(columns, schema)
        if schema is None or table.schema == schema:
            return table
        present = set(table.column_names)
        arrays = [
            table[x.name].cast(x.type) if x.name in present else arrow.nulls(len(table), x.type)
            for x in schema
        ]
        return arrow.Table.from_arrays(arrays, schema=schema)

    @contextmanager
    def _fitting(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, ValueError, OverflowError) as error:
            rows = f"the rows from {batch.place(0)} on" if batch.rows else "the rows"
            raise InputError(
                f"{rows} do not fit in Parquet's typed columns ({error}); write JSON Lines"
            ) from None


def _mixes_booleans(cells: list[Any]) -> bool:
    """Whether they share a column with floats, at any depth."""
    kinds = set(map(type, cells))
    inner: defaultdict[str | None, list[Any]] = defaultdict(list)
    for cell in cells if kinds & {dict, list} else ():
        if isinstance(cell, list):
            inner[None] += cell
        for key, value in cell.items() if isinstance(cell, dict) else ():
            inner[key].append(value)
    return {bool, float} <= kinds or any(map(_mixes_booleans, inner.values()))


WRITERS: dict[str, type[Writer]] = {
    ".jsonl": JsonWriter,
    ".ndjson": JsonWriter,
    ".csv": CsvWriter,
    ".tsv": TsvWriter,
    ".parquet": ParquetWriter,
    ".pq": ParquetWriter,
    ".npy": ArrayWriter,
}


def free_name(name: str, taken: Container[str], neighbours: Container[str]) -> str:
    """What to call an input's column, if a result may have its name."""
    free = name
    while free in taken or (free != name and free in neighbours):
        free = f"input_{free}"
    return free


def with_results(
    table: Any, names: Mapping[str, str], results: Results, example: Row, sources: Sequence[Any]
) -> Any:
    """An Arrow table under new `names`, then the results, with the notes of `sources`' schemas."""
    arrow = import_parquet()
    fields, arrays = [x.with_name(names[x.name]) for x in table.schema], table.columns
    for name, values in results.items():
        arrays.append(
            arrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            if isinstance(values, np.ndarray)
            else arrow.array(values, arrow.array([example[name]]).type)
        )
        fields.append(arrow.field(name, arrays[-1].type))
    schema = arrow.schema(fields)
    notes = metadata.carried(sources, schema, names)
    return arrow.Table.from_arrays(arrays, schema=schema.with_metadata(notes) if notes else schema)


def as_json(value: Any) -> str:
    if isinstance(value, np.ndarray):  # The fewest digits that give each float32 back, and fast.
        return orjson.dumps(np.ascontiguousarray(value), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    text = json.dumps(value, ensure_ascii=False, default=_spelt)
    if not isinstance(value, str) and ("NaN" in text or "Infinity" in text):  # JSON has neither.
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def _spelt(value: Any) -> str:
    """For the types that Parquet has and JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that looks like a formula; an apostrophe keeps it text."""
    if isinstance(value, list | dict | np.ndarray):
        return as_json(value)
    if value is None or isinstance(value, int | float):
        return value
    text = _spelt(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
