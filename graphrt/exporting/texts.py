"""The code that makes a text or a pair into a sequence, cut as formats/tokenizer.py cuts it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphrt.exporting.status import Status, fail, refuse
from graphrt.exporting.tables import Tables
from graphrt.exporting.wordpiece import Reader
from graphrt.formats.spans import Template
from graphrt.simd.hosted import Code
from graphrt.simd.values import Count, Pointer, Value

_ALL = 2**62


@dataclass(frozen=True)
class Encoder:
    tables: Tables
    templates: tuple[Template, Template]  # For one text, and for a pair.
    prefix: str
    max_length: int
    cuts_left: bool

    def encode(
        self,
        k: Code,
        item: Count,
        texts: Sequence[tuple[Pointer, Value]],
        ids: Pointer,
        segments: Pointer | None,
    ) -> tuple[Value, Value]:
        """How many ids were written, and whether any were cut. Bad input leaves the function."""
        template, prefix = self.templates[len(texts) - 1], self.prefix.encode()
        if (room := self.max_length - template.size) < len(texts):
            fail(k, Status.BAD_ARGUMENT, f"max_length {self.max_length} leaves no room for a pair")
        readers = [Reader.new(k, self.tables, prefix, text=x, size=size) for x, size in texts]
        for reader in readers:
            refuse(k, reader.size < 0, Status.BAD_ARGUMENT, "item %ld has a negative size", item)
            place = reader.first_invalid()
            problem = "item %ld is not valid UTF-8, at byte %ld"
            refuse(k, place < reader.size, Status.BAD_TEXT, problem, item, place)
        readers[0].place = -len(prefix)

        def write_segments(start: Value, count: Count, segment: int) -> None:
            if segments is not None:
                with k.loop(count) as place:
                    segments[start + place] = segment

        def write_run(start: Value, run: list[tuple[int, int]]) -> Value:
            for place, (token, segment) in enumerate(run):
                ids[start + place] = token
                write_segments(start + place, 1, segment)
            return start + len(run)

        end, cut = write_run(k.index(0), template.runs[0]), k.typed(0, "bool")
        shares = [k.index(room)] if len(readers) == 1 else _shares(k, readers, ids, room)
        for reader, share, segment, run in zip(
            readers, shares, template.segments, template.runs[1:], strict=True
        ):
            skip = k.max(reader.scan(ids, 0, 0, _ALL) - share, 0) if self.cuts_left else 0
            count = reader.scan(ids + end, skip, share, skip + share + 1)
            kept = k.min(count, share)
            write_segments(end, kept, segment)
            end, cut = write_run(end + kept, run), cut | (count > share)
        return end, cut


def _shares(k: Code, readers: list[Reader], unused: Pointer, room: int) -> list[Value]:
    """The shorter text keeps up to half; the longer one, or the second of equals, has the rest."""
    counts = [k.var(reader.scan(unused, 0, 0, room + 1)) for reader in readers]
    if room % 2:  # Then it matters which is longer, even if both are far too long.
        with k.when((counts[0].value > room) & (counts[1].value > room)):
            for count, reader in zip(counts, readers, strict=True):
                count.value = reader.scan(unused, 0, 0, _ALL)
    first, second = (count.value for count in counts)
    shorter = k.min(k.min(first, second), room // 2)
    share = k.select(first > second, room - shorter, shorter)
    return [share, room - share]
