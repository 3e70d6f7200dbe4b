"""Carry texts through a program. Each thread tokenises its own chunk, so no core waits for that."""

from __future__ import annotations

import itertools
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from graphrt.errors import InputError, ModelError, TruncationWarning
from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.op import Array
from graphrt.graph.origin import frames_inside
from graphrt.graph.sizes import fixed
from graphrt.runtime.chunks import chunks
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import Loader
from graphrt.runtime.pool import POOL, Crew
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.texts import Item, likely_tokens

T = TypeVar("T")
Plan = TypeVar("Plan")
Inputs = Mapping[str, Sequence[int]]  # One sequence's. A scalar is a list of one.
_LOOKUPS_PER_RELEASE = 2048


def inputs_of(encoded: Encoded) -> Inputs:
    return {"ids": encoded.ids, "segments": encoded.segments}


class Runner:
    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer, loader: Loader) -> None:
        self.blueprint, self.tokenizer, self.loader = blueprint, tokenizer, loader
        self._looked_up = 0

    def tokenize(self, items: Sequence[Item]) -> list[Encoded]:
        encoded = [_about(index, self.tokenizer.encode, item) for index, item in enumerate(items)]
        self._report_cuts(sum(each.cut for each in encoded), len(items))
        return encoded

    def run(
        self,
        executable: Executable,
        items: Sequence[Item],
        collect: Callable[[range, list[Array]], None],
        inputs: Callable[[Item, Encoded], Inputs] = lambda _, encoded: inputs_of(encoded),
    ) -> None:
        """Cut each item to one sequence. `collect` gets each chunk's item numbers and outputs."""

        def run_chunk(chunk: range, crew: Crew) -> int:
            encoded = [_about(index, self.tokenizer.encode, items[index]) for index in chunk]
            batch = [_about(n, inputs, items[n], x) for n, x in zip(chunk, encoded, strict=True)]
            collect(chunk, self._forward(executable, batch, chunk, crew))
            return sum(each.cut for each in encoded)

        self._report_cuts(sum(self._in_chunks(run_chunk, items)), len(items))

    def map(
        self,
        executable: Executable,
        items: Sequence[Item],
        finish: Callable[[Array], T],
        inputs: Callable[[Item, Encoded], Inputs] = lambda _, encoded: inputs_of(encoded),
    ) -> list[T]:
        """`finish` of each item's output."""
        results: dict[int, list[T]] = {}

        def collect(chunk: range, outputs: list[Array]) -> None:
            results[chunk.start] = list(map(finish, outputs))

        self.run(executable, items, collect, inputs)
        return [result for start in sorted(results) for result in results[start]]

    def map_windows(
        self,
        executable: Executable,
        items: Sequence[Item],
        split: Callable[[Item], tuple[Plan, list[Inputs]]],
        join: Callable[[Plan, list[Array]], T],
    ) -> list[T]:
        """Nothing is cut: `split` makes any number of sequences, whose outputs go to `join`."""

        def run_chunk(chunk: range, crew: Crew) -> list[T]:
            plans, parts = zip(
                *(_about(index, split, items[index]) for index in chunk), strict=True
            )
            batch = [each for part in parts for each in part]
            owners = [index for index, part in zip(chunk, parts, strict=True) for _ in part]
            outputs: list[Array] = []
            for run in chunks([len(each["ids"]) for each in batch]):
                span = slice(run.start, run.stop)
                outputs += self._forward(executable, batch[span], owners[span], crew)
            ready = iter(outputs)
            return [
                join(plan, [next(ready) for _ in part])
                for plan, part in zip(plans, parts, strict=True)
            ]

        return [result for part in self._in_chunks(run_chunk, items) for result in part]

    def verify(self) -> None:
        self.blueprint.verify()
        self.loader.verify()

    def _in_chunks(self, function: Callable[[range, Crew], T], items: Sequence[Item]) -> list[T]:
        sizes = array("f", (min(likely_tokens(item), self.tokenizer.max_length) for item in items))
        return POOL.map(function, chunks(sizes), self.loader.threads)

    def _forward(
        self, executable: Executable, batch: Sequence[Inputs], owners: Sequence[int], crew: Crew
    ) -> list[Array]:
        """Each sequence's part of a program's one output."""
        signature = executable.signature
        ((output, kind),) = signature.outputs.items()
        counted = {str(x.shape[0]): name for name, x in signature.inputs.items() if x.shape}
        lengths = [{length: len(each[name]) for length, name in counted.items()} for each in batch]
        tokens = [len(each["ids"]) for each in batch]
        if 0 in tokens:
            raise InputError(f"item {owners[tokens.index(0)]} has no tokens")
        inputs = {
            name: np.fromiter(itertools.chain(*[each[name] for each in batch]), np.int32)
            for name in signature.inputs
        }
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
            raise ModelError(
                f"{self.blueprint.name} gave NaN or infinity for item {index}; "
                "its weights or its builder are at fault, and `graphrt check` shows where"
            )
        return results

    def _count_lookups(self, tokens: int) -> None:
        """The system maps many rows round each that is read, so a whole table would soon be in."""
        self._looked_up += tokens
        if self._looked_up > _LOOKUPS_PER_RELEASE:
            self._looked_up = 0
            self.blueprint.release()

    def _report_cuts(self, cut: int, total: int) -> None:
        if cut:
            warning = TruncationWarning(cut, total, self.tokenizer.max_length)
            warnings.warn(warning, stacklevel=frames_inside() + 1)


def _about(index: int, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except InputError as error:
        raise InputError(f"item {index}: {error}") from None
