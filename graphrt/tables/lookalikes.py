"""Tables that were taken for plain text, as a pipe has no suffix. Prose must never match."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress

LINES_NEEDED = 20
_FORMATS = {",": "csv", "\t": "tsv", ";": "csv", "|": "csv"}
_NAME = re.compile(r"((#|[^\W\d])([\w./()%-]*[\w)%])?([ :]+[\w/()%-]+){0,3})?")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_TEXT_NAMES = {"text", "sentence", "review", "comment", "tweet", "review_text", "description"}
_USUAL_NAMES = _TEXT_NAMES | {
    "id", "idx", "index", "label", "labels", "query", "question", "context", "answer", "title",
    "body", "content", "prompt", "url", "score", "name", "premise", "hypothesis", "sentiment",
    "message", "passage", "document", "category", "headline", "summary", "rating", "author",
}  # fmt: skip


def table_format(lines: Sequence[str], titled: bool) -> str | None:
    """The format that a file's first lines, without the blank ones, plainly have.

    If `titled`, a table may have lines above it. A document that quotes one has those too.
    """
    if is_json(lines):
        return "jsonl"
    # One column has no delimiter. A list of single words may well begin with this one.
    if lines and lines[0].strip('" ').casefold() in _TEXT_NAMES:
        return "csv" if any(" " in line for line in lines[1:]) else None
    lines = [line for line in lines if line.strip("".join(_FORMATS))]  # A spreadsheet's blank rows.
    for delimiter, name in _FORMATS.items():
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=delimiter))
            for number, cells in enumerate(rows if titled else rows[:1]):
                # Under a title, it takes more to be sure.
                sure = number == 0 or ("text" in map(str.casefold, cells) and rows[number + 1 :])
                if sure and _is_header(cells, rows[number + 1 :]):
                    return name
    return None


def is_json(lines: Sequence[str]) -> bool:
    """Objects on their own lines, or the start of an array of them or of an indented one."""
    with suppress(IndexError, ValueError, RecursionError):
        value = json.loads(lines[0])
        value = value[0] if isinstance(value, list) else value
        return isinstance(value, dict) and bool(value)
    return bool(re.match(r'(\[\s*\{|\{\s*\n)\s*"[^"\n]*"\s*:', "\n".join(lines[:3]).lstrip()))


def _is_header(cells: list[str], rows: list[list[str]]) -> bool:
    names = [cell.strip().casefold() for cell in cells]
    named = [name for name in names if name]
    if len(names) < 2 or not 0 < len(named) == len(set(named)):
        return False
    if not all(map(_NAME.fullmatch, named)):
        return False
    rows = rows[:-1] or rows  # The last may have been cut inside a quoted cell.
    regular = all(len(row) == len(names) for row in rows)
    if any(cell.startswith(" ") for cell in cells):  # As prose has, after its commas.
        return regular and bool(rows) and "text" in names and _has_numbers(rows)
    if "text" in names:  # Its cells may hold delimiters that nobody quoted.
        return all(len(row) >= len(names) for row in rows)
    parts = [part for name in names for part in re.split(r"[_\d]", name)]  # As in review_id.
    return regular and (not _USUAL_NAMES.isdisjoint(parts) or _has_numbers(rows))


def _has_numbers(rows: list[list[str]]) -> bool:
    columns = zip(*rows, strict=True)
    return any(all(_NUMBER.fullmatch(cell.strip()) for cell in column) for column in columns)
