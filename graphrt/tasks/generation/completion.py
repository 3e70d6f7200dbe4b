"""A text that is being generated. Several can take their next step in one pass over the weights."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from graphrt.graph.op import Array
from graphrt.tasks.generation.rules import Rules
from graphrt.tasks.generation.sampling import Sampler
from graphrt.tasks.generation.session import Programs, Session
from graphrt.tasks.generation.spelling import Speller

_PROMPT_RUN = 512  # Tokens in one step: enough to share the weights' way from memory.
_SIDE_BY_SIDE = 12  # Texts. More would gain little, and each has a cache.
_FURTHEST_AHEAD = 256  # Finished texts that may wait for an earlier one.


@dataclass(eq=False)
class Completion:
    programs: Programs
    begin: Callable[[], Session]
    keep: Callable[[Session], None]  # Is handed the session at the end.
    waiting: list[int]  # What has yet to be read.
    sampler: Sampler
    speller: Speller
    rules: Rules
    sinks: bool
    prompt_tokens: int
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reason: str = ""  # Once it has ended: "stop", "length", or "context" if that filled up first.
    _session: Session | None = None

    @property
    def most(self) -> float:
        """The limit on its new tokens."""
        return self.rules.most

    @property
    def pieces(self) -> Iterator[str]:
        """The text, with an empty piece for each step that added none."""
        while not self.reason:
            yield from advance([self])

    def _ready(self) -> Session:
        if not self._session:
            self._session = self.begin()
            self.waiting = self.waiting[len(self._session.tokens) :]
        context = self.programs.catalogue.max_length
        if len(self._session.tokens) + len(self.waiting) > context:
            self.waiting = self._session.shifted(self.waiting, context)
        return self._session

    def _take(self, session: Session, logits: Array) -> str:
        self.waiting = self.waiting[_PROMPT_RUN:]
        if self.waiting:
            return ""
        if self.rules.apply(logits, session.tokens, len(self.tokens)):
            piece = self._write(self.sampler.choose(logits, session.tokens), session.tokens)
        else:
            piece, self.reason = "", "stop"
        if self.reason:
            piece += self.speller.finish()
            self.keep(session)
            self._session = None
        self.text += piece
        return piece

    def _write(self, token: int, earlier: list[int]) -> str:
        self.tokens.append(token)
        self.waiting, piece = [token], ""
        if ended := token in self.rules.ends:
            self.speller.pass_over(token)
        else:
            piece = self.speller.add(token)
        if ended or self.speller.stopped or self.rules.stops(earlier, token):
            self.reason = "stop"
        elif len(self.tokens) >= self.most:
            self.reason = "length"
        elif len(earlier) == self.programs.catalogue.max_length and not self.sinks:
            self.reason = "context"
        return piece


def advance(completions: Sequence[Completion]) -> list[str]:
    """Step unfinished completions of one model, and give what each has added.

    Each gets the bits that it would alone. Some may have to wait for a later call.
    """
    programs, room = completions[0].programs, _PROMPT_RUN
    runs: dict[Session, list[int]] = {}
    moving = []
    for each in completions if programs.batches else completions[:1]:
        session = each._ready()
        run = each.waiting[:_PROMPT_RUN]
        if len(run) <= max(room, 1):  # Prompts take turns, so that none holds up the rest for long.
            runs[session], room = run, room - len(run) * (len(run) > 1)
            moving.append(each)
    rows = Session.feed_each(programs.next, runs).reshape(len(runs), -1)
    pieces = {x: x._take(session, row) for x, session, row in zip(moving, runs, rows, strict=True)}
    return [pieces.get(each, "") for each in completions]


def finished(completions: Iterable[Completion]) -> Iterator[Completion]:
    """Run them side by side, and give them back in order."""
    coming, begun = iter(completions), deque[Completion]()
    while True:
        free = _SIDE_BY_SIDE - sum(not each.reason for each in begun)
        begun.extend(itertools.islice(coming, free if len(begun) < _FURTHEST_AHEAD else 0))
        if not begun:
            return
        advance([each for each in begun if not each.reason])
        while begun and begun[0].reason:
            yield begun.popleft()
