"""What a picture is made of, and which runs of it repeat."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_SHORTEST_FOLD = 4


class Fact(NamedTuple):
    label: str
    text: str
    link: str | None = None  # The key of a box, in any picture of the page.


@dataclass
class Box:
    key: str
    lines: list[str]
    kind: str  # Chooses its colour.
    sources: list[str]  # The keys of the boxes that have arrows to it.
    likeness: Hashable  # Equal in boxes that may be folded onto each other.
    facts: list[Fact] = field(default_factory=list)
    share: float = 0  # Of the time.


class Bar(NamedTuple):
    """A rectangle in a chart of memory: some bytes, for some steps."""

    label: str
    link: str
    offset: int
    size: int
    first: int
    last: int


class Chart(NamedTuple):
    title: str
    steps: int
    bars: list[Bar]


class Fold(NamedTuple):
    """`copies` runs of `period` boxes, each like the first."""

    start: int
    period: int
    copies: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.copies


def find_folds(boxes: Sequence[Box]) -> list[Fold]:
    """The repeat that hides the most boxes, then likewise before and after it."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(box.likeness, len(numbers)) for box in boxes])
    folds, spans = [], [(0, len(codes))]
    while spans:
        start, stop = spans.pop()
        part, best = codes[start:stop], Fold(start, 0, 1)
        for period in range(_SHORTEST_FOLD, len(part) // 2 + 1):
            breaks = np.flatnonzero(np.r_[True, part[period:] != part[:-period], True])
            longest = int(np.diff(breaks).argmax())
            repeats = int(breaks[longest + 1] - breaks[longest] - 1) // period
            if repeats * period > (best.copies - 1) * best.period:
                best = Fold(start + int(breaks[longest]), period, repeats + 1)
        if best.period:
            folds.append(best)
            spans += [(start, best.start), (best.stop, stop)]
    return sorted(folds)


def printable(text: str) -> str:
    """With control characters and lone surrogates spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
