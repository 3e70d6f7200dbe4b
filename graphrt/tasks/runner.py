"""Carry texts through a program. Each thread tokenises its own chunk, so no core waits for that."""

from __future__ import annotations

import itertools
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphrt.errors import InputError, ModelError, TruncationWarning
from graphrt.formats.checkpoint import Checkpoint
from graphrt.formats.tokenizer import Encoded, Tokenizer
from graphrt.graph.op import Array
from graphrt.graph.sizes import fixed
from graphrt.runtime.chunks import chunks
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import Loader
from graphrt.runtime.pool import POOL, Crew
from graphrt.tasks.texts import Item, likely_tokens

# Is handed each chunk's item numbers, their lengths in tokens, and the rows of its output.
Collect = Callable[[range, list[int], Array], None]
_LOOKUPS_PER_RELEASE = 2048


class Runner:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, loader: Loader) -> None:
        self.checkpoint, self.tokenizer, self.loader = checkpoint, tokenizer, loader
        self._looked_up = 0

    def tokenize(self, items: Sequence[Item]) -> list[Encoded]:
        encoded = self._encode(items, range(len(items)))
        self._report_cuts(sum(each.cut for each in encoded), len(items))
        return encoded

    def run(
        self,
        executable: Executable,
        items: Sequence[Item],
        collect: Collect,
        options: Mapping[str, int] = {},
    ) -> None:
        """Run a program with one output. `options` are scalar inputs, the same for all items."""
        ((output, kind),) = executable.signature.outputs.items()

        def run_chunk(chunk: range, crew: Crew) -> int:
            ids, segments, cuts = zip(*self._encode(items, chunk), strict=True)
            lengths = [len(each) for each in ids]
            if 0 in lengths:
                raise InputError(f"item {chunk[lengths.index(0)]} has no tokens")
            inputs = {name: np.full(len(chunk), value, np.int32) for name, value in options.items()}
            for name, rows in (("ids", ids), ("segments", segments)):
                inputs[name] = np.fromiter(itertools.chain(*rows), np.int32)
            self.verify()
            flat = executable.run([{"n": n} for n in lengths], inputs, crew, chunk.start)[output]
            self._count_lookups(sum(lengths))
            result = flat.reshape(-1, fixed(kind.shape[-1]))
            if not np.isfinite(result).all():
                row = int(np.isfinite(result).all(axis=1).argmin())
                index = row if len(kind.shape) == 1 else int((np.cumsum(lengths) > row).argmax())
                raise ModelError(
                    f"{self.checkpoint.name} gave NaN or infinity for item {chunk[index]}; "
                    "its weights are damaged, or so large that f32 overflows"
                )
            collect(chunk, lengths, result)
            return sum(cuts)

        limit = self.tokenizer.max_length
        sizes = array("f", (min(likely_tokens(item), limit) for item in items))
        self._report_cuts(sum(POOL.map(run_chunk, chunks(sizes), self.loader.threads)), len(items))

    def verify(self) -> None:
        self.checkpoint.verify()
        self.loader.verify()

    def _count_lookups(self, tokens: int) -> None:
        """The system maps many rows round each that is read, so a whole table would soon be in."""
        self._looked_up += tokens
        if self._looked_up > _LOOKUPS_PER_RELEASE:
            self._looked_up = 0
            self.checkpoint.tensors.release()

    def _encode(self, items: Sequence[Item], chunk: range) -> list[Encoded]:
        encoded = []
        for index in chunk:
            try:
                encoded.append(self.tokenizer.encode(items[index]))
            except InputError as error:
                raise InputError(f"item {index}: {error}") from None
        return encoded

    def _report_cuts(self, cut: int, total: int) -> None:
        if cut:
            message = (
                f"cut {cut} of {total} texts to max_length, {self.tokenizer.max_length} tokens"
            )
            warnings.warn(message, TruncationWarning, stacklevel=4)
