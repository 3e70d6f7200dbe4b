"""The span of a context that answers a question, as transformers 4's pipeline chooses it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrt.errors import InputError
from graphrt.formats.excerpts import READ_LIMIT
from graphrt.formats.spans import Spans, windows
from graphrt.formats.tokenizer import Tokenizer
from graphrt.graph.op import Array
from graphrt.tasks.runner import Inputs, Split
from graphrt.tasks.texts import Item

# The pipeline's defaults: the first three are in tokens, and are what such models are trained with.
_WINDOW, _OVERLAP, _LONGEST_ANSWER, _CANDIDATES = 384, 128, 15, 12


@dataclass(frozen=True)
class Answer:
    text: str
    start: int
    end: int
    score: float


class Reading(NamedTuple):
    context: str
    spans: Spans
    windows: list[slice]
    lead: int  # How many tokens come before the context in each window.


@dataclass
class Answerer:
    tokenizer: Tokenizer

    def split(self, pair: Item) -> Split:
        (question, context), finder = (pair[0], pair[1]), self.tokenizer.spans
        size = min(self.tokenizer.max_length, _WINDOW)
        asked = finder.find(question[:READ_LIMIT]).ids.tolist()
        room = size - finder.pair.size - len(asked)
        if room < size // 8 + 1 or len(question) > READ_LIMIT:
            raise InputError(
                f"the question leaves too few of a window's {size} tokens for the context; "
                "shorten it, or check that it and the context are the right way round"
            )
        spans = finder.find(context)
        if not asked or not len(spans.ids):
            raise InputError(f"the {'context' if asked else 'question'} is empty")
        cuts = windows(len(spans.ids), room, min(_OVERLAP, size // 2, room * 7 // 8))
        lead = sum(map(len, finder.pair.runs[:2])) + len(asked)
        batch: list[Inputs] = [finder.pair.fill(asked, spans.ids[cut].tolist()) for cut in cuts]
        return Split(batch, Reading(context, spans, cuts, lead))

    def join(self, reading: Reading, outputs: list[Array]) -> Answer:
        """Spans that are the same words, in any case, pool their scores."""
        places: dict[str, tuple[int, int]] = {}
        totals: dict[str, float] = {}
        for cut, logits in zip(reading.windows, outputs, strict=True):
            for start, end, score in _candidates(reading, cut, logits):
                words = reading.context[start:end].lower()
                places.setdefault(words, (start, end))
                totals[words] = totals.get(words, 0) + score
        best = max(totals, key=totals.__getitem__)
        start, end = places[best]
        return Answer(reading.context[start:end], start, end, totals[best])


def _candidates(reading: Reading, cut: slice, logits: Array) -> Iterator[tuple[int, int, float]]:
    """A window's likeliest spans, best first, widened to whole words."""
    _, starts, ends, words, _ = (field[cut] for field in reading.spans)
    # The first token stands for "no answer here", and takes its share of the probability.
    logits = np.concatenate([logits[:1], logits[reading.lead : reading.lead + len(words)]])
    weights = np.exp(logits - logits.max(axis=0))
    opens, closes = (weights / weights.sum(axis=0))[1:].T
    lasts = np.arange(len(words))[:, None] + np.arange(_LONGEST_ANSWER)
    scores = np.where(
        lasts < len(words), opens[:, None] * closes.take(lasts, mode="clip"), -1
    ).ravel()
    likeliest = np.argpartition(-scores, _CANDIDATES)[:_CANDIDATES]
    for index in sorted(likeliest.tolist(), key=lambda index: (-scores[index], index)):
        if scores[index] >= 0:
            first = np.searchsorted(words, words[index // _LONGEST_ANSWER])
            last = np.searchsorted(words, words[lasts.flat[index]], side="right") - 1
            yield int(starts[first]), int(ends[last]), float(scores[index])
