"""Turn tokens into text as they come, holding back what a later one could change."""

from __future__ import annotations

from collections.abc import Sequence

from graphrt.formats.tokenizer_files import Pipeline

_UNFINISHED = "\ufffd"
_MOST_HELD = 16  # Tokens. No character takes so many, so by then the bytes are really invalid.


class Speller:
    """Only whole characters come out, and nothing that may be the start of a stop string."""

    def __init__(self, pipeline: Pipeline, before: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = pipeline.backend.decode, stops
        # Whether a token starts with a space depends on there being one before it.
        self._lead, self._new = list(before[-1:]), list[int]()
        while self._decode(self._lead).startswith(_UNFINISHED) and len(self._lead) < min(
            len(before), _MOST_HELD
        ):
            self._lead = list(before[-len(self._lead) - 1 :])  # Back to its character's first byte.
        self._held, self.stopped = "", False

    def add(self, token: int) -> str:
        self._new.append(token)
        text = self._fresh()
        if text.endswith(_UNFINISHED) and len(self._new) < _MOST_HELD:
            return ""
        self._lead, self._new = self._new if text else self._lead, []
        return self._released(text, ended=False)

    def finish(self) -> str:
        return "" if self.stopped else self._released(self._fresh(), ended=True)

    def _fresh(self) -> str:
        lead, whole = self._decode(self._lead), self._decode(self._lead + self._new)
        return str(whole.removeprefix(lead) if whole.startswith(lead) else self._decode(self._new))

    def _released(self, text: str, ended: bool) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops)
        )
        cut = len(text) if ended else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
