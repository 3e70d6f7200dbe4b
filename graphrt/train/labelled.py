"""Texts or pairs with their labels, from a table or from Python."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import InputError, sketch
from graphrt.tables.batch import Batch, match_columns, no_such_columns
from graphrt.tables.reading import FORMATS, PLAIN, Source, format_of
from graphrt.tasks.jobs import items_of
from graphrt.tasks.texts import Item, check_items, check_text

_FRACTION, _WHOLE = re.compile(r"-?\d*[.,]0*[1-9]\d*"), re.compile(r"-?[0-9]{1,18}(\.0)?")
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none"}


class Labelled(NamedTuple):
    items: list[Item]
    labels: list[str]


def read_labelled(
    data: Any, columns: Sequence[str], label: str, format: str | None, note: Callable[[str], None]
) -> Labelled:
    for column in (*columns, label):
        check_text(column, "a column's name")
    found = Labelled([], [])
    for batch in _batches(data, columns, format, note):
        found.items.extend(check_items(items_of(batch)))
        for index, row in enumerate(batch.rows):
            if (names := match_columns([label], row)) is None:
                raise no_such_columns(batch.place(index), [label], row, "--label")
            if names[0] in (match_columns(columns, row) or ()):
                raise InputError(
                    f"the column {names[0]!r} cannot hold both the texts and the labels"
                )
            found.labels.append(_label(row[names[0]], batch.place(index)))
    if not found.items:
        name = data if isinstance(data, str | os.PathLike) else "the data"
        raise InputError(f"{name} has no rows")
    if (empty := sum(not "".join(item).strip() for item in found.items)) == len(found.items):
        raise InputError("every text is empty; is that the right column?")
    if empty:
        note(f"{empty:,} of {len(found.items):,} rows have an empty text")
    return found


def _batches(
    data: Any, columns: Sequence[str], format: str | None, note: Callable[[str], None]
) -> Iterator[Batch]:
    if isinstance(data, str | os.PathLike):
        if format not in (None, *FORMATS):
            tables = ", ".join(each for each in FORMATS if each not in PLAIN)
            raise InputError(f"input_format must be one of {tables}, not {format!r}")
        if (format := format or format_of(Path(data))) in PLAIN:
            raise InputError(
                f"{data} must be a table with labels: .jsonl, .csv, .tsv or .parquet, "
                "or give --input-format"
            )
        yield from Source(existing(data), format, columns, 1024, note).batches()
        return
    if isinstance(data, Mapping) or hasattr(data, "columns"):  # Iterating would give the names.
        raise InputError(
            f"the data must be a file or a list with a dict for each row, not a "
            f'{type(data).__name__}; from pandas, give frame.to_dict("records")'
        )
    batch = Batch("row {}")
    for number, row in enumerate(data if np.iterable(data) else [data]):
        if not isinstance(row, Mapping):
            raise InputError(f"the data must be a file or dicts, and row {number} is {sketch(row)}")
        batch.add(number, dict(row), columns)
    yield batch


def existing(file: str | os.PathLike[str]) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"give a file's path, not {sketch(file)}")
    path = Path(file).expanduser()
    if path.is_dir() or not (path.exists() or str(file) == "-"):
        raise InputError(f"there is no file {file}")
    return path


def _label(value: Any, place: str) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not text or _FRACTION.fullmatch(text):
        raise InputError(f"{place} has {sketch(value)} as its label; give a name or a whole number")
    return text


def classes_of(labels: Sequence[str]) -> list[str]:
    names = sorted(set(labels), key=lambda x: (float(x) if _WHOLE.fullmatch(x) else math.inf, x))
    words = [name for name in names if not _WHOLE.fullmatch(name)]
    if words and words != names and _MISSING.issuperset(map(str.casefold, words)):
        raise InputError(f"among numbers, the label {words[0]!r} looks missing; remove those rows")
    if len(names) < 2:
        raise InputError(f"every row has the label {names[0]!r}; a classifier needs two or more")
    if len(names) > max(len(labels) / 2, 100):
        raise InputError(
            f"{len(labels):,} rows have {len(names):,} labels; is that the right column?"
        )
    spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise InputError(f"the labels {other!r} and {name!r} may be one; spell them alike")
    return names
