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
    form: str,
    note: Callable[[str], None],
    header: list[str],
) -> Iterator[tuple[int, Row]]:
    """`form` is "csv", "tsv" or "tabs". A blank row is an empty dict. This fills `header`."""
    csv.field_size_limit(LONGEST_CELL)
    top, skipped, delimiter = _find_header(
        lines, name, wanted, "\t" if form == "tabs" else _DELIMITERS
    )
    if any(line.strip(f"{_DELIMITERS} \r\n") for line in top[:skipped]):
        note(f"{name} has its header on line {skipped + 1}; the lines above it are left out")
    dialect: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if form == "tabs" else {}
    # In a table that was typed as `id, text`, the spaces belong to the delimiters.
    _, *later = _cells(top[skipped], delimiter)
    dialect["skipinitialspace"] = bool(later) and all(cell.startswith(" ") for cell in later)
    rest = itertools.chain(top[skipped:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, **dialect)
    number = skipped + 1
    try:
        for cells in reader:
            if not header:
                header += _names(_trimmed(cells), name)
            elif (filled := _trimmed(cells)) or (cells == [""] and len(header) == 1):
                _check(cells, filled, header, f"line {number} of {name}")
                # Many programs write TSV with no quoting, and two quotes would join their rows.
                if form == "tsv" and any("\t" in cell.partition("\n")[2] for cell in cells):
                    raise csv.Error
                yield number, dict(zip(header, cells, strict=False))
            else:
                yield number, {}
            number = skipped + reader.line_num + 1
    except csv.Error:
        advice = 'end the cell with ", and write any " inside it as ""'
        if form == "tsv":
            advice = (
                "give --input-format tabs if quotes are just text, or csv if they enclose cells"
            )
        raise InputError(f"line {number} of {name} has a stray quote; {advice}") from None


def _find_header(
    lines: Iterator[str], name: str, wanted: Sequence[str], delimiters: str
) -> tuple[list[str], int, str]:
    """The lines that were read, which of them is the header, and its delimiter."""
    top: list[str] = []
    splits: list[dict[str, list[str]]] = []
    found = None
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN)):
        top.append(line)
        splits.append(split := {d: _trimmed(_cells(line, d)) for d in delimiters})
        if fitting := [d for d, cells in split.items() if match_columns(wanted, cells)]:
            delimiter = max(fitting, key=lambda each: len(_cells(line, each)))
            if len(split[delimiter]) > 1:
                found = number, delimiter
                break
            found = found or (number, delimiter)  # It may yet turn out to be a title.
    rows = [cells for split in splits[:5] for cells in split.values() if cells]
    if not rows:
        raise InputError(f"{name} has no header; its first line must name the columns")
    first = next(cells for cells in rows if len(cells) > 1 or max(map(len, rows)) == 1)
    if found is None:
        raise no_such_columns(name, wanted, first)
    number, delimiter = found
    *above, header = (split[delimiter] for split in splits[: number + 1])
    # A title is narrower than the table, or has a blank line under it, or is a single cell.
    narrower = all(sum(map(bool, cells)) < len(header) for cells in above)
    if not (narrower or not above[-1] or [*map(len, above)] == [1]):
        raise InputError(
            f"{name} has no column {wanted[-1]!r} until line {number + 1}, and the lines above "
            f"that look like rows; remove them, or choose with --column from {first!r:.300}"
        )
    # One column needs no delimiter, so its texts may have been saved with any unquoted.
    return top, number, delimiter if len(_cells(top[number], delimiter)) > 1 else _NO_DELIMITER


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
