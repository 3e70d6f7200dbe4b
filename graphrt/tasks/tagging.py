"""Entities, as transformers' token-classification pipeline groups them with `first`.

A long text is read in overlapping windows, and each token is judged in the one whose edge it is
furthest from. Words are grouped afterwards, so no entity is cut in two or found twice.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrt.formats.spans import Spans, windows
from graphrt.formats.tokenizer import Tokenizer
from graphrt.graph.op import Array
from graphrt.tasks.runner import Split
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


@dataclass
class Tagger:
    tokenizer: Tokenizer
    labels: list[str]

    def split(self, text: Item) -> Split:
        assert isinstance(text, str)
        spans, template = self.tokenizer.spans.find(text), self.tokenizer.spans.single
        room, count = self.tokenizer.max_length - template.size, len(spans.ids)
        cuts = windows(count, room, min(_OVERLAP, room // 2)) if count else []
        return Split(
            [template.fill(spans.ids[x].tolist()) for x in cuts], Reading(text, spans, cuts)
        )

    def join(self, reading: Reading, outputs: list[Array]) -> list[Entity]:
        text, spans, cuts = reading
        if not cuts:
            return []
        lead = len(self.tokenizer.spans.single.runs[0])
        seams = [0, *((a.stop + b.start) // 2 for a, b in itertools.pairwise(cuts)), len(spans.ids)]
        scores = np.concatenate(
            [
                output[lead + start - cut.start : lead + stop - cut.start]
                for output, cut, (start, stop) in zip(
                    outputs, cuts, itertools.pairwise(seams), strict=True
                )
            ]
        )
        firsts = np.flatnonzero(np.r_[True, ~spans.continues[1:]])
        lasts, scores = np.r_[firsts[1:], len(spans.ids)] - 1, scores[firsts]
        columns = scores.argmax(axis=1), spans.starts[firsts], spans.ends[lasts], scores.max(axis=1)

        groups: list[list[tuple[str, int, int, float]]] = []
        for number, start, end, score in zip(*(column.tolist() for column in columns), strict=True):
            label = self.labels[number]
            if not groups or label.startswith("B-") or _kind(label) != _kind(groups[-1][-1][0]):
                groups.append([])
            groups[-1].append((label, start, end, score))
        entities = []
        for words in groups:
            if (label := words[0][0].split("-", 1)[-1]) != "O":
                start, end = words[0][1], words[-1][2]
                score = sum(word[3] for word in words) / len(words)
                entities.append(Entity(label, start, end, text[start:end], score))
        return entities


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label
