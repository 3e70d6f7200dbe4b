"""What a generation config forbids, forces and favours, and where it ends a text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphrt.formats.generation import GenerationSettings
from graphrt.formats.tokenizer_faults import blames_tokenizer
from graphrt.formats.tokenizer_files import Pipeline
from graphrt.graph.op import Array
from graphrt.tasks.generation.sampling import penalise


class Rules:
    """They are transformers' logits processors and stopping criteria, for one text."""

    def __init__(
        self,
        settings: GenerationSettings,
        pipeline: Pipeline,
        prompt: Sequence[int],
        start: int,
        most: float,
    ) -> None:
        """The decoder reads `start` tokens, its `prompt` or one that stands for it, then writes."""
        self.ends, self.most = settings.eos_token_id, most
        self._given, self._decode = settings.others, blames_tokenizer(pipeline.backend.decode)
        self._prompt, self._start = prompt, start

    def apply(self, logits: Array, earlier: Sequence[int], written: int) -> bool:
        """Change the logits of the next token, and say whether any token is still allowed."""
        if not (given := self._given):
            return True
        for length, biases in self._biases.items():
            for token, bias in biases.get(tuple(_last(earlier, length)), {}).items():
                logits[token] += bias
        if "encoder_repetition_penalty" in given:
            penalise(logits, self._prompt, 1 / given["encoder_repetition_penalty"])
        _forbid(logits, _repeats(earlier, earlier, given.get("no_repeat_ngram_size", 0)))
        _forbid(
            logits, _repeats(self._prompt, earlier, given.get("encoder_no_repeat_ngram_size", 0))
        )
        if written < given.get("min_new_tokens", given.get("min_length", 0) - self._start):
            _forbid(logits, self.ends)
        forces_first = self._start == 1 and "forced_bos_token_id" in given
        if forces_first and not written:
            _force(logits, [given["forced_bos_token_id"]])
        if written == self.most - 1 and "forced_eos_token_id" in given:
            _force(logits, given["forced_eos_token_id"])
        _forbid(logits, given.get("suppress_tokens", ()))
        if written == int(forces_first):
            _forbid(logits, given.get("begin_suppress_tokens", ()))
        return bool(logits.max() > -math.inf)

    def stops(self, earlier: Sequence[int], token: int) -> bool:
        """Whether this token completes one of `stop_strings`, which may begin in the prompt."""
        if not (stops := self._given.get("stop_strings")):
            return False
        tail = _last(earlier, 4 * max(map(len, stops)) + 1)  # A character is four tokens at most.
        before, text = (self._decode(x, skip_special_tokens=False) for x in (tail, [*tail, token]))
        old = len(before.rstrip("\ufffd"))  # The token may finish a character.
        return any(stop in text[max(old - len(stop) + 1, 0) :] for stop in stops)

    @cached_property
    def _biases(self) -> dict[int, dict[tuple[int, ...], dict[int, float]]]:
        """By the length of what comes before a token, and then by those tokens."""
        bad = [
            (x, -math.inf)
            for x in self._given.get("bad_words_ids", ())
            if len(x) > 1 or x[0] not in self.ends
        ]
        biases: dict[int, dict[tuple[int, ...], dict[int, float]]] = defaultdict(dict)
        for (*before, token), bias in [*self._given.get("sequence_bias", ()), *bad]:
            biases[len(before)].setdefault(tuple(before), {})[token] = bias
        return biases


def _last(tokens: Sequence[int], count: int) -> list[int]:
    return list(tokens[max(len(tokens) - count, 0) :])


def _repeats(text: Sequence[int], earlier: Sequence[int], size: int) -> list[int]:
    """The tokens that, after `earlier`, would repeat one of a text's n-grams of this size."""
    if not 0 < size <= min(len(text), len(earlier) + 1):
        return []
    grams = sliding_window_view(np.array(text), size)
    return list(grams[(grams[:, :-1] == _last(earlier, size - 1)).all(axis=1), -1])


def _forbid(logits: Array, tokens: Iterable[int]) -> None:
    logits[[token for token in tokens if 0 <= token < len(logits)]] = -math.inf


def _force(logits: Array, tokens: Sequence[int]) -> None:
    logits[:] = -math.inf
    logits[list(tokens)] = 0
