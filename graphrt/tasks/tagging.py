"""Entities: runs of whole words, each word with the label of its first token.

A long text is read in overlapping windows, and each token is judged in the one whose edge it is
furthest from. Words are grouped afterwards, so no entity is cut in two or found twice.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrt.formats.spans import Spans, check_windows, windows
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.words import bounds
from graphrt.graph.op import Array
from graphrt.tasks.runner import Inputs, Split
from graphrt.tasks.schemes import scheme_of
from graphrt.tasks.texts import Item

_OVERLAP = 128


@dataclass(frozen=True)
class Entity:
    label: str
    start: int
    end: int
    text: str
    score: float


class Reading(NamedTuple):
    text: str
    spans: Spans
    windows: list[slice]


class Tagger:
    def __init__(self, tokenizer: Tokenizer, labels: list[str]) -> None:
        self._tokenizer, self._scheme = tokenizer, scheme_of(tuple(labels))

    def split(self, text: Item, most_tokens: int | None = None) -> Split:
        assert isinstance(text, str)
        spans, template = self._tokenizer.spans.find(text), self._tokenizer.spans.single
        room, count = self._tokenizer.max_length - template.size, len(spans.ids)
        cuts = windows(count, room, min(_OVERLAP, room // 2)) if spans.opens.any() else []
        check_windows(cuts, self._tokenizer.max_length, most_tokens)
        batch: list[Inputs] = [template.fill(spans.ids[cut]) for cut in cuts]
        return Split(batch, Reading(text, spans, cuts), condense=_likeliest)

    def join(self, reading: Reading, outputs: list[Array]) -> list[Entity]:
        text, spans, cuts = reading
        if not cuts:
            return []
        verdicts = self._verdicts(reading, outputs)
        labels, (tokens, starts, ends) = verdicts[:, 0].astype(np.int32), spans.words()
        # Models are taught a word's label on the lone mark of its start, or on its first letters.
        tokens += (spans.ends[tokens] == starts) & self._scheme.outside[labels[tokens]]
        labels, scores, entities = labels[tokens], verdicts[tokens, 1], []
        for first, last in self._scheme.entities(labels):
            start, end = bounds(text, *((starts.item(n), ends.item(n)) for n in (first, last)))
            score = sum(scores[first : last + 1].tolist()) / (last + 1 - first)
            kind = self._scheme.kinds[labels[first]]
            entities.append(Entity(kind, start, end, text[start:end], score))
        return entities

    def _verdicts(self, reading: Reading, outputs: list[Array]) -> Array:
        """Each token's row, from the window whose edge it is furthest from."""
        cuts, lead = reading.windows, len(self._tokenizer.spans.single.runs[0])
        seams = [0, *((a.stop + b.start) // 2 for a, b in itertools.pairwise(cuts)), cuts[-1].stop]
        return np.concatenate(
            [
                output[lead + start - cut.start : lead + stop - cut.start]
                for output, cut, (start, stop) in zip(
                    outputs, cuts, itertools.pairwise(seams), strict=True
                )
            ]
        )


def _likeliest(scores: Array) -> Array:
    """For each token, the number of its likeliest label, and that label's score."""
    labels = scores.argmax(axis=1)
    return np.array([labels, scores[np.arange(len(labels)), labels]], np.float32).T
