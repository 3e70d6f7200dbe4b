"""One HTML file that needs nothing else. Its script sets all users' text as text."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from graphrt.drawing.boxes import Box, Chart, find_folds, printable
from graphrt.drawing.graphviz import lay_out

_LONGEST_LINE = 44
_CHARACTER, _LINE, _PADDING = 7.3, 15, 8  # In pixels, as page.css and page.js have them.


def page(
    title: str,
    pictures: Mapping[str, Sequence[Box]],
    charts: Sequence[Chart] = (),
    notes: Sequence[str] = (),
) -> str:
    data = {
        "title": title,
        "notes": notes,
        "pictures": [{"title": name} | _picture(boxes) for name, boxes in pictures.items()],
        "charts": [each._asdict() | {"bars": [b._asdict() for b in each.bars]} for each in charts],
    }
    files = resources.files(__package__)
    frame, style, script = (
        (files / f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    # With no "<" in it, nothing can end the element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(frame).substitute(style=style, script=script, data=text)


def embedded(document: str) -> str:
    """A page inside another, such as a notebook, whose styles and scripts it must not touch."""
    return (
        f'<iframe sandbox="allow-scripts" title="graphrt" srcdoc="{html.escape(document)}" '
        'style="width: 100%; height: 560px; border: 1px solid #ccc"></iframe>'
    )


def _picture(boxes: Sequence[Box]) -> dict[str, Any]:
    folds, numbers = find_folds(boxes), {box.key: number for number, box in enumerate(boxes)}
    # Each box's place is that of its like in the first copy.
    places, copies = list(range(len(boxes))), [(-1, 0)] * len(boxes)
    for number, fold in enumerate(folds):
        for index in range(fold.start, fold.stop):
            copy, offset = divmod(index - fold.start, fold.period)
            places[index], copies[index] = fold.start + offset, (number, copy)

    lines = [[_shortened(printable(line)) for line in box.lines] for box in boxes]
    sizes: dict[int, tuple[float, float]] = {}
    arrows: dict[tuple[int, int], None] = {}
    for index, (box, place) in enumerate(zip(boxes, places, strict=True)):
        width = max(map(len, lines[index])) * _CHARACTER + 2 * _PADDING
        height = len(lines[index]) * _LINE + _PADDING
        before = sizes.get(place, (0, 0))
        sizes[place] = max(width, before[0]), max(height, before[1])
        for source in (numbers[key] for key in box.sources):
            # The frame stands for the arrows from each copy to the next.
            if copies[source] == copies[index] or copies[source][0] != copies[index][0]:
                arrows[places[source], place] = None
    frames = [range(fold.start, fold.start + fold.period) for fold in folds]
    return {
        "layout": lay_out(sizes, arrows, frames),
        "folds": [fold._asdict() for fold in folds],
        "boxes": [
            {"key": box.key, "kind": box.kind, "share": box.share, "facts": box.facts}
            | {"lines": lines[index], "place": places[index]}
            for index, box in enumerate(boxes)
        ],
    }


def _shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"…{line[1 - _LONGEST_LINE :]}"
