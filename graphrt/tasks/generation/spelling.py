"""Turn tokens into text as they come, holding back what a later one could change."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from graphrt.formats.tokenizer_faults import blames_tokenizer
from graphrt.formats.tokenizer_files import Pipeline

_UNFINISHED = "\ufffd"
_MOST_HELD = 16  # Tokens. No character takes so many, so by then the bytes are really invalid.


class Speller:
    """Only whole characters come out, and nothing that may be the start of a stop string."""

    def __init__(self, pipeline: Pipeline, before: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = blames_tokenizer(pipeline.backend.decode), stops
        # Whether a token starts with a space depends on there being one before it.
        self._lead, self._new = list(before[-1:]), list[int]()
        while self._decode(self._lead).startswith(_UNFINISHED) and len(self._lead) < min(
            len(before), _MOST_HELD
        ):
            self._lead = list(before[-len(self._lead) - 1 :])  # Back to its character's first byte.
        self._held: list[tuple[str, bool]] = []  # Characters to show, and whole tokens not to.
        self.stopped = False

    def add(self, token: int) -> str:
        if self._stops and not self._decode([token]):  # Such as a special token.
            self.pass_over(token)
        self._new.append(token)
        text = self._fresh()
        if text.endswith(_UNFINISHED) and len(self._new) < _MOST_HELD:
            return self._released("", ended=False)
        self._lead, self._new = self._new if text else self._lead, []
        return self._released(text, ended=False)

    def pass_over(self, token: int) -> None:
        """A stop string may hold a token that is not shown, but not a fragment of one."""
        if text := self._decode([token], skip_special_tokens=False):
            self._held.append((text, False))

    def finish(self) -> str:
        return "" if self.stopped else self._released(self._fresh(), ended=True)

    def _fresh(self) -> str:
        lead, whole = self._decode(self._lead), self._decode(self._lead + self._new)
        return str(whole.removeprefix(lead) if whole.startswith(lead) else self._decode(self._new))

    def _released(self, text: str, ended: bool) -> str:
        if not self._stops:
            return text
        held = self._held + [(x, True) for x in text]
        found, begun = list[int](), [len(held)]
        for places in (range(len(held)), [n for n, (_, shown) in enumerate(held) if shown]):
            text = "".join(held[n][0] for n in places)
            starts = list(itertools.accumulate((len(held[n][0]) for n in places), initial=0))
            edges = set(starts)
            for (place, start), stop in itertools.product(
                zip(places, starts, strict=False), self._stops
            ):
                if text.startswith(stop, start) and start + len(stop) in edges:
                    found.append(place)
                elif not ended and stop.startswith(text[start:]):
                    begun.append(place)
        self.stopped, cut = bool(found), min(found or begun)
        self._held = held[cut:]
        return "".join(x for x, shown in held[:cut] if shown)
