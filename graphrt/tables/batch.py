"""What passes from a reader to a writer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphrt.errors import InputError, sketch

Row = dict[str, Any]


@dataclass
class Batch:
    unit: str  # What `numbers` count, and in which file: "line {} of a.csv".
    numbers: list[int] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    texts: list[tuple[str, ...]] = field(default_factory=list)  # Of the chosen columns.
    arrow: Any = None  # The same rows with their own types, if they came from Parquet.
    header: Sequence[str] = ()  # A table's columns, which it has even with no rows.
    # Each row's place among all that were read, from 0. Blank rows count.
    indices: list[int] = field(default_factory=list)

    def add(self, number: int, row: Row, columns: Sequence[str]) -> None:
        self.numbers.append(number)
        if (names := match_columns(columns, row)) is None:
            raise no_such_columns(self.place(-1), columns, row)
        for name in names:
            if not isinstance(row[name], str):
                found = "null" if row[name] is None else sketch(row[name])
                raise InputError(f"{self.place(-1)} has {found} as its {name!r}, not a text")
        self.rows.append(row)
        self.texts.append(tuple(row[name] for name in names))

    def place(self, index: int) -> str:
        return self.unit.replace("{}", str(self.numbers[index]), 1)

    def only(self, index: int) -> Batch:
        arrow = None if self.arrow is None else self.arrow.slice(index, 1)
        one = slice(index, index + 1)
        numbers, rows, texts = self.numbers[one], self.rows[one], self.texts[one]
        return Batch(self.unit, numbers, rows, texts, arrow, self.header, self.indices[one])

    @property
    def schema(self) -> Any:
        return None if self.arrow is None else self.arrow.schema

    @staticmethod
    def joined(batches: Sequence[Batch]) -> Batch:
        """Of batches that have one schema."""
        whole = Batch(batches[0].unit)
        for batch in batches:
            whole.numbers += batch.numbers
            whole.rows += batch.rows
            whole.texts += batch.texts
            whole.indices += batch.indices
        if batches[0].arrow is not None:
            whole.arrow = import_parquet().Table.from_batches([batch.arrow for batch in batches])
        return whole


def match_columns(wanted: Sequence[str], present: Collection[str]) -> list[str] | None:
    """The present names for those wanted, whatever their case and the spaces round them."""
    found = []
    for name in wanted:
        alike = [each for each in present if _folded(each) == _folded(name)]
        if name not in present and len(alike) != 1:
            return None
        found.append(name if name in present else alike[0])
    return found


def _folded(name: str) -> str:
    return name.strip().casefold()


def no_such_columns(
    place: str, wanted: Sequence[str], present: Collection[str], option: str = "--column"
) -> InputError:
    missing = next(name for name in wanted if match_columns([name], present) is None)
    return InputError(
        f"{place} has no column {missing!r}; choose with {option} from {list(present)!r:.300}"
    )


def import_parquet() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow; install graphrt's `parquet` extra") from None
    return pyarrow
