"""The span of a context that answers a question, scored as transformers 4's pipeline scores it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphrt.errors import InputError
from graphrt.formats.excerpts import READ_LIMIT
from graphrt.formats.spans import check_windows, windows
from graphrt.formats.tokenizer import Tokenizer
from graphrt.formats.words import bounds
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
    words: Array  # Each word's first token.
    starts: Array  # Of each word.
    ends: Array
    blank: Array  # Whether each token is space between words.
    windows: list[slice]
    lead: int  # How many tokens come before the context in each window.


@dataclass
class Answerer:
    tokenizer: Tokenizer

    def split(self, pair: Item, most_tokens: int | None = None) -> Split:
        (question, context), finder = (pair[0], pair[1]), self.tokenizer.spans
        size = min(self.tokenizer.max_length, _WINDOW)
        asked = finder.ids(question[:READ_LIMIT])
        room = size - finder.pair.size - len(asked)
        if room < size // 8 + 1 or len(question) > READ_LIMIT:
            raise InputError(
                f"the question leaves too few of a window's {size} tokens for the context; "
                "shorten it, or check that it and the context are the right way round"
            )
        spans = finder.find(context)
        if not len(asked) or not question.strip():
            raise InputError("the question is empty")
        if not spans.opens.any():
            raise InputError("the context is empty")
        cuts = windows(len(spans.ids), room, min(_OVERLAP, size // 2, room * 7 // 8))
        check_windows(cuts, size, most_tokens)
        lead = sum(map(len, finder.pair.runs[:2])) + len(asked)
        batch: list[Inputs] = [finder.pair.fill(asked, spans.ids[cut]) for cut in cuts]
        blank = (spans.starts == spans.ends) & ~spans.opens
        return Split(batch, Reading(context, *spans.words(), blank, cuts, lead))

    def join(self, reading: Reading, outputs: list[Array]) -> Answer:
        """Spans that are the same words, in any case, pool their scores.

        The answer lies at the place that any one window scored highest.
        """
        totals, best = defaultdict[str, float](float), dict[str, tuple[float, int, int]]()
        for cut, logits in zip(reading.windows, outputs, strict=True):
            places = defaultdict[tuple[int, int], float](float)
            for start, end, score in _candidates(reading, cut, logits):
                places[start, end] += score
            for (start, end), score in places.items():
                words = reading.context[start:end].lower()
                totals[words] += score
                if words not in best or score > best[words][0]:
                    best[words] = score, start, end
        words = max(totals, key=totals.__getitem__)
        _, start, end = best[words]
        return Answer(reading.context[start:end], start, end, totals[words])


def _candidates(reading: Reading, cut: slice, logits: Array) -> Iterator[tuple[int, int, float]]:
    """A window's likeliest spans, best first, widened to whole words."""
    tokens = np.arange(cut.start, cut.stop)
    # A span that ends in space ends with the word before; one that starts there, with the next.
    closing = reading.words.searchsorted(tokens, side="right") - 1
    opening = np.maximum(closing + reading.blank[cut], 0)
    # The first token stands for "no answer here", and takes its share of the probability.
    logits = np.concatenate([logits[:1], logits[reading.lead : reading.lead + len(tokens)]])
    weights = np.exp(logits - logits.max(axis=0))
    opens, closes = (weights / weights.sum(axis=0))[1:].T
    lasts = np.arange(len(tokens))[:, None] + np.arange(_LONGEST_ANSWER)
    possible = (lasts < len(tokens)) & (closing.take(lasts, mode="clip") >= opening[:, None])
    scores = np.where(possible, opens[:, None] * closes.take(lasts, mode="clip"), -1).ravel()
    likeliest = np.argpartition(-scores, _CANDIDATES)[:_CANDIDATES]
    likeliest = likeliest[np.lexsort((likeliest, -scores[likeliest]))]
    likeliest = likeliest[scores[likeliest] >= 0]
    words = opening[likeliest // _LONGEST_ANSWER], closing[lasts.flat[likeliest]]
    edges = (zip(reading.starts[n].tolist(), reading.ends[n].tolist(), strict=True) for n in words)
    for first, last, score in zip(*edges, scores[likeliest].tolist(), strict=True):
        yield *bounds(reading.context, first, last), score
