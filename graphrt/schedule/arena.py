"""Lifetimes in, offsets out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

_NEAR_ENOUGH, _MOST_ATTEMPTS = 1.02, 32


class Lifetime(NamedTuple):
    size: int
    first: int  # The step that writes it.
    last: int  # The last step that reads it.


def peak(lifetimes: Collection[Lifetime]) -> int:
    """The most bytes that are live at once. No placing can take fewer."""
    starts = {lifetime.first for lifetime in lifetimes}
    return max(sum(x.size for x in lifetimes if x.first <= step <= x.last) for step in starts)


def place(lifetimes: Sequence[Lifetime]) -> list[int]:
    """Offsets at which no two buffers that are live together overlap.

    Large buffers go first. The best packing is NP-hard to find, so while the arena is larger than
    it need be, those that ended up too high are moved to the front and all are placed again.
    """
    clashes = [
        [n for n, other in enumerate(lifetimes) if other.first <= last and first <= other.last]
        for _, first, last in lifetimes
    ]
    order = sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].size)
    least, attempts = peak(lifetimes), []
    for _ in range(_MOST_ATTEMPTS):
        offsets = _first_fit(lifetimes, clashes, order)
        ends = [offset + lifetime.size for offset, lifetime in zip(offsets, lifetimes, strict=True)]
        attempts.append((max(ends), offsets))
        if max(ends) <= least * _NEAR_ENOUGH:
            break
        order.sort(key=lambda index: ends[index] <= least * _NEAR_ENOUGH)
    return min(attempts)[1]


def _first_fit(
    lifetimes: Sequence[Lifetime], clashes: list[list[int]], order: list[int]
) -> list[int]:
    """Each buffer in turn takes the lowest offset that is free for its whole life."""
    offsets: dict[int, int] = {}
    for index in order:
        offset = 0
        for start, other in sorted((offsets[n], n) for n in clashes[index] if n in offsets):
            if start >= offset + lifetimes[index].size:
                break
            offset = max(offset, start + lifetimes[other].size)
        offsets[index] = offset
    return [offsets[index] for index in range(len(lifetimes))]
