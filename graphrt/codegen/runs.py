"""The tile of a product in runs, which ops/runs.py describes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from graphrt.codegen.tiles import Panel, Prefetch
from graphrt.simd.kernel import Kernel
from graphrt.simd.values import Pointer, Ramp


@dataclass(frozen=True)
class RunTile:
    """Registers hold the runs' 16-bit sums, and `out` their totals."""

    spans: int

    def __str__(self) -> str:
        return f"runs{self.spans}"

    def __call__(
        self,
        k: Kernel,
        dtype: str,
        rows: list[Pointer],
        panel: Panel,
        out: list[Pointer],
        prefetch: Prefetch,
    ) -> None:
        assert isinstance(panel.vectors, int)
        width, length = panel.vectors * k.target.lanes, panel.depth // self.spans
        columns = [Ramp(k, first) for first in range(0, width, k.target.lanes)]
        for row, column in itertools.product(out, columns):
            row[column] = 0
        ahead = k.var(0)
        with k.loop(length) as run:
            starts = [row[panel.depth + run].splat(k.target.lanes) for row in rows]
            sums = [[k.var(start) for _ in columns] for start in starts]
            step = k.var(run)
            with k.repeat() as leave_if:
                weights = [(panel.words + step.value * width)[column] for column in columns]
                (prefetch.start + ahead.value).prefetch()
                for row, totals in zip(rows, sums, strict=True):
                    word = row[step.value].splat(k.target.lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = k.dot(dtype, total.value, weight, word)
                ahead.value += prefetch.pace
                step.value += length
                leave_if(step.value >= panel.depth)
            for row, totals in zip(out, sums, strict=True):
                for column, total in zip(columns, totals, strict=True):
                    row[column] += k.summed(dtype, total.value)
