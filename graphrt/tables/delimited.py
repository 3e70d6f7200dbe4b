"""CSV and TSV, as spreadsheets save them. The header shows the table's start and delimiter."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphrt.errors import InputError
from graphrt.tables.batch import Row, match_columns, no_such_columns

LONGEST_CELL = 2**27
_HEADER_WITHIN = 50  # Lines.
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\udfff"


def read_rows(
    lines: Iterator[str],
    name: str,
    wanted: Sequence[str],
    quoted: bool,
    note: Callable[[str], None],
) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(LONGEST_CELL)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    skipped, delimiter = _find_header(top, name, wanted, _DELIMITERS if quoted else "\t")
    if any(line.strip(f"{_DELIMITERS} \r\n") for line in top[:skipped]):
        note(f"{name} has its header on line {skipped + 1}; the lines above it are left out")
    dialect: dict[str, Any] = {} if quoted else {"quoting": csv.QUOTE_NONE}
    rest = itertools.chain(top[skipped:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, **dialect)
    header: list[str] = []
    number = skipped + 1
    try:
        for cells in reader:
            if not header:
                header = _names(_trimmed(cells), name)
            elif filled := _trimmed(cells):
                _check(cells, filled, header, f"line {number} of {name}")
                yield number, dict(zip(header, cells, strict=False))
            else:
                yield number, {}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        advice = (
            "--input-format tabs reads quotes as text"
            if delimiter == "\t"
            else 'write " as "" in a cell'
        )
        raise InputError(f"line {number} of {name} has a stray quote ({error}); {advice}") from None


def _find_header(
    top: list[str], name: str, wanted: Sequence[str], delimiters: str
) -> tuple[int, str]:
    """The first line that names the wanted columns, if all above it are too short to be rows."""
    splits = [{d: _trimmed(_cells(line, d)) for d in delimiters} for line in top]
    for number, split in enumerate(splits):
        if fitting := [d for d, cells in split.items() if match_columns(wanted, cells)]:
            delimiter = max(fitting, key=lambda each: len(split[each]))
            width = len(split[delimiter])
            if any(sum(map(bool, above[delimiter])) >= max(width, 2) for above in splits[:number]):
                break
            # One column needs no delimiter, so its texts may have been saved with any unquoted.
            return number, delimiter if len(_cells(top[number], delimiter)) > 1 else _NO_DELIMITER
    if not (rows := [cells for split in splits[:5] for cells in split.values() if cells]):
        raise InputError(f"{name} has no header; its first line must name the columns")
    likeliest = next(cells for cells in rows if len(cells) > 1 or max(map(len, rows)) == 1)
    if match_columns(wanted, likeliest):
        raise InputError(f"{name} has rows above its header; remove them")
    raise no_such_columns(name, wanted, likeliest)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at its end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]


def _names(cells: list[str], name: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        twice = next(each for each in names if names.count(each) > 1)
        raise InputError(f"{name} has two columns called {twice!r}; rename one")
    return names


def _check(cells: list[str], filled: list[str], header: list[str], place: str) -> None:
    if len(filled) > len(header) or len(cells) < len(header):
        count = len(filled if len(filled) > len(header) else cells)
        raise InputError(
            f"{place} has {count} cells where the header has {len(header)}; "
            "put quotes round any text that holds a delimiter or a line break"
        )
    if len(header) > 1 and [cell.strip("\ufeff ") for cell in filled] == header:
        raise InputError(f"{place} repeats the header; remove it")
