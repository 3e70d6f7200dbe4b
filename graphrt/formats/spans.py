"""All the tokens of a text of any length, with their places in it, and windows over them."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphrt.formats.tokenizer_files import Pipeline

Array = np.ndarray[Any, Any]
_PIECE = 2**15  # Characters tokenised at once; the library takes a hundred bytes for each.
# Where a piece may end, best first: before a space, after a line or sentence, anywhere.
_ENDINGS = [re.compile(rf"(?s).*{end}") for end in (r"\S(?= )", "[\n\u3002]", "")]


class Spans(NamedTuple):
    """Each field has an entry for each token."""

    ids: Array
    starts: Array
    ends: Array
    words: Array  # Equal for the tokens of one word, as the tokenizer splits words.
    continues: Array  # Whether transformers' tagger would join it to the token before.


class Template(NamedTuple):
    """The runs of special (id, segment) round a text or a pair, and the texts' own segments."""

    runs: list[list[tuple[int, int]]]
    segments: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def fill(self, *texts: list[int]) -> dict[str, list[int]]:
        ids, segments = list[int](), list[int]()
        for run, text, segment in zip(self.runs, [*texts, []], [*self.segments, 0], strict=True):
            ids += [token for token, _ in run] + text
            segments += [own for _, own in run] + [segment] * len(text)
        return {"ids": ids, "segments": segments}


class SpanFinder:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._backend = pipeline, pipeline.backend

    def find(self, text: str) -> Spans:
        parts = [self._of_piece(text, start, stop) for start, stop in _pieces(text)]
        return (
            parts[0] if len(parts) == 1 else Spans(*map(np.concatenate, zip(*parts, strict=True)))
        )

    @cached_property
    def single(self) -> Template:
        return self._template(None)

    @cached_property
    def pair(self) -> Template:
        return self._template("a")

    def _template(self, second: str | None) -> Template:
        encoding, segments = self._backend.encode("a", second), dict[int, int]()
        runs = [list[tuple[int, int]]() for _ in range(3 if second else 2)]
        facts = zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True)
        for token, segment, owner in facts:
            if owner is None:
                runs[len(segments)].append((token, segment * self._pipeline.has_segments))
            else:
                segments[owner] = segment * self._pipeline.has_segments
        return Template(runs, list(segments.values()))

    def _of_piece(self, text: str, start: int, stop: int) -> Spans:
        (encoding,) = self._backend.encode_batch([text[start:stop]], add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T + start
        if getattr(self._backend.model, "continuing_subword_prefix", None):
            continues = np.fromiter(map(len, encoding.tokens), int) != ends - starts
        else:
            joined = (n > 0 and " " not in text[n - 1 : n + 1] for n in starts.tolist())
            continues = np.fromiter(joined, bool)
        continues &= ids != self._pipeline.roles.get("unk", -1)
        # A piece has fewer words than twice its characters, so these differ from the next piece's.
        return Spans(
            ids, starts, ends, np.array(encoding.word_ids, np.int64) + 2 * start, continues
        )


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > _PIECE:
        matches = (ending.match(text, start, start + _PIECE) for ending in _ENDINGS)
        stop = next(filter(None, matches)).end()
        yield start, stop
        start = stop
    yield start, len(text)


def windows(count: int, size: int, overlap: int) -> list[slice]:
    """Runs of at most `size` that cover `count` tokens, each sharing `overlap` with the last."""
    firsts = range(0, max(count - overlap, 1), size - overlap)
    return [slice(first, min(first + size, count)) for first in firsts]
