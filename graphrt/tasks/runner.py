"""Carry texts through a program. Each thread tokenises its own chunk, so no core waits for that."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from graphrt.errors import InputError, TruncationWarning, warn
from graphrt.formats.tokenizer import Encoded
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.runtime.chunks import chunks
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import Loader
from graphrt.runtime.pool import POOL, Crew
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.texts import Item, likely_tokens

T = TypeVar("T")
Inputs = Mapping[str, Sequence[int]]  # One sequence's. A scalar is a list of one.
_LOOKUPS_PER_RELEASE = 2048


def inputs_of(encoded: Encoded) -> Inputs:
    return {"ids": encoded.ids, "segments": encoded.segments}


class Split(NamedTuple):
    """An item as the sequences that stand for it: one that may be cut, or any number of windows."""

    sequences: list[Inputs]
    plan: Any = None
    cut: bool = False
    condense: Callable[[Array], Array] = np.asarray  # What `join` needs of a sequence's output.


@dataclass(frozen=True)
class Task(Generic[T]):
    """Any thread may split an item, run its sequences beside others', and join their outputs."""

    executable: Executable
    split: Callable[[Any], Split]
    join: Callable[[Any, list[Array]], T]  # Takes the split's plan.


class Runner:
    def __init__(self, blueprint: Blueprint, loader: Loader, max_length: int) -> None:
        self.blueprint, self.loader, self.max_length = blueprint, loader, max_length
        self._looked_up = 0

    def run(self, task: Task[T], items: Sequence[Item], results: Any) -> None:
        """Put each item's result at its index in `results`."""

        def run_chunk(chunk: range, crew: Crew) -> int:
            splits = [about(index, task.split, items[index]) for index in chunk]
            batch = [each for split in splits for each in split.sequences]
            owners = [n for n, split in zip(chunk, splits, strict=True) for _ in split.sequences]
            outputs: list[Array] = []
            for run in chunks([len(each["ids"]) for each in batch]):
                span = slice(run.start, run.stop)
                found = self.forward(task.executable, batch[span], owners[span], crew)
                for index, rows in zip(owners[span], found, strict=True):
                    outputs.append(splits[index - chunk.start].condense(rows))
            ready = iter(outputs)
            for index, split in zip(chunk, splits, strict=True):
                results[index] = task.join(split.plan, [next(ready) for _ in split.sequences])
            return sum(split.cut for split in splits)

        sizes = array("f", (min(likely_tokens(item), self.max_length) for item in items))
        self.report_cuts(sum(POOL.map(run_chunk, chunks(sizes), self.loader.threads)), len(items))

    def map(self, task: Task[T], items: Sequence[Item]) -> list[T]:
        results: list[Any] = [None] * len(items)
        self.run(task, items, results)
        return results

    def verify(self) -> None:
        self.blueprint.verify()
        self.loader.verify()

    def forward(
        self, executable: Executable, batch: Sequence[Inputs], owners: Sequence[int], crew: Crew
    ) -> list[Array]:
        """Each sequence's part of a program's one output."""
        ((output, kind),) = executable.signature.outputs.items()
        tokens = [len(each["ids"]) for each in batch]
        if 0 in tokens:
            raise InputError(f"item {owners[tokens.index(0)]} has no tokens")
        lengths, inputs = executable.gather(batch)
        self.verify()
        rows = executable.run(lengths, inputs, crew, owners)[output]
        self._count_lookups(sum(tokens))

        rows = rows.reshape(-1, fixed(kind.shape[-1]))
        if len(kind.shape) == 1:
            results = list(rows)
        else:
            ends = list(
                itertools.accumulate((each[str(kind.shape[0])] for each in lengths), initial=0)
            )
            results = [rows[start:stop] for start, stop in itertools.pairwise(ends)]
        if not np.isfinite(rows).all():
            index = next(
                n for n, x in zip(owners, results, strict=True) if not np.isfinite(x).all()
            )
            raise self.blueprint.not_finite(f" for item {index}")
        return results

    def _count_lookups(self, tokens: int) -> None:
        """The system maps many rows round each that is read, so a whole table would soon be in."""
        self._looked_up += tokens
        if self._looked_up > _LOOKUPS_PER_RELEASE:
            self._looked_up = 0
            self.blueprint.release()

    def report_cuts(self, cut: int, total: int) -> None:
        if cut:
            warn(TruncationWarning(cut, total, self.max_length))


def about(index: int, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except InputError as error:
        raise InputError(f"item {index}: {error}") from None
