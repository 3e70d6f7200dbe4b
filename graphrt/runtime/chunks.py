"""Cut a batch into chunks: the runs of sequences that one thread carries through every step."""

from __future__ import annotations

from collections.abc import Sequence

# Enough rows to pay for reading the weights, few enough that activations stay in L2.
CHUNK_ROWS = 192


def chunks(rows: Sequence[float], usual: int = CHUNK_ROWS) -> list[range]:
    """Consecutive runs of about equal size, given each sequence's number of rows."""
    total = sum(rows)
    target = total / max(1, round(total / usual))
    runs, start, size = [], 0, 0.0
    for index, count in enumerate(rows):
        if size and size + count / 2 > target:
            runs.append(range(start, index))
            start, size = index, 0
        size += count
    return [*runs, range(start, len(rows))] if rows else []
