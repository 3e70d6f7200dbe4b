"""Lifetimes in, offsets out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    size: int
    first: int  # The step that writes it.
    last: int  # The last step that reads it.


def place(lifetimes: Sequence[Lifetime]) -> list[int]:
    """Offsets at which no two buffers that are live together overlap.

    Large buffers go first, each at the lowest offset that is free for its whole life.
    """
    offsets: dict[int, int] = {}
    for index in sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].size):
        size, first, last = lifetimes[index]
        taken = sorted(
            (offset, offset + lifetimes[other].size)
            for other, offset in offsets.items()
            if lifetimes[other].first <= last and first <= lifetimes[other].last
        )
        offset = 0
        for start, end in taken:
            if start >= offset + size:
                break
            offset = max(offset, end)
        offsets[index] = offset
    return [offsets[index] for index in range(len(lifetimes))]
