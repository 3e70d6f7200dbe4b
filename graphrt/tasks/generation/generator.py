"""Continue a text, reply in a chat, or score a text, with a decoder."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from graphrt.errors import InputError, ModelError, sketch
from graphrt.formats.generation import GenerationSettings
from graphrt.graph.op import Array
from graphrt.graph.sources import convert
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.generation.completion import Completion
from graphrt.tasks.generation.config import Config
from graphrt.tasks.generation.rules import Rules
from graphrt.tasks.generation.sampling import Sampler
from graphrt.tasks.generation.session import Programs, Session
from graphrt.tasks.generation.spelling import Speller
from graphrt.tasks.runner import Inputs
from graphrt.tasks.texts import check_count, check_flag, check_text, listed

Prompt = str | Sequence[int]
_SCORED_RUN = 128  # Tokens in one run. Each has a row of logits.
_LONGEST_TOKEN = 128  # In characters. It only keeps a hopeless prompt from being tokenised.


class Generator:
    """Threads may share it, as each call has a session of its own."""

    def __init__(self, catalogue: Catalogue, usual: GenerationSettings) -> None:
        self._catalogue, self._blueprint, self._usual = catalogue, catalogue.blueprint, usual
        self.programs, self.context = Programs(catalogue), catalogue.max_length
        self._reads = "source" in self._blueprint.graph.inputs
        self._start = usual.decoder_start_token_id or 0
        self._last_chat = deque[Session](maxlen=1)

    def complete(
        self,
        prompt: Any,
        max_tokens: int | EllipsisType | None = ...,
        temperature: float | None = None,
        top_p: float | None = None,
        stop: str | Iterable[str] | None = (),
        seed: int | None = None,
        sinks: bool = False,
        generation_config: Mapping[str, Any] | None = None,
        *,
        chat: bool = False,
        default_tokens: int | None = 256,
    ) -> Completion:
        """Everything is checked now, and nothing is run until the pieces are asked for.

        Without `max_tokens`, the limit is the model's, or else `default_tokens`.
        """
        config = Config(self._blueprint.name, self._usual, generation_config)
        settings = config.checked(self.programs.vocabulary)
        sampler = Sampler(settings, temperature, top_p, seed)
        config.refuse_unsupported(sampler.is_greedy)
        if max_tokens is not ... and max_tokens is not None:
            max_tokens = check_count(max_tokens, "max_tokens")
        stops = (
            [stop]
            if isinstance(stop, str) or not np.iterable(stop)
            else listed(stop, "stop strings")
        )
        if stop is not None and not all(isinstance(x, str) and x for x in stops):
            raise InputError(
                f"stop must be a text or a list of them, none empty, not {sketch(stop)}"
            )
        ids = self._ids(
            self._rendered(prompt) if chat else prompt, not chat, sinks and not self._reads
        )
        source, read = (ids, [settings.decoder_start_token_id or 0]) if self._reads else (None, ids)
        most = config.limit(len(read), default_tokens) if max_tokens is ... else max_tokens
        pipeline = self._blueprint.pipeline
        resumes = chat and not source
        return Completion(
            self.programs,
            begin=lambda: self._resumed(read) if resumes else Session(self.programs, source),
            keep=self._last_chat.append if resumes else lambda _: None,
            waiting=read,
            sampler=sampler,
            speller=Speller(pipeline, [] if chat else read, [*filter(None, stops)]),
            rules=Rules(settings, pipeline, ids, len(read), most or math.inf),
            sinks=check_flag(sinks, "sinks"),
            prompt_tokens=len(ids),
        )

    def logits(self, ids: Prompt, source: Prompt | None) -> Array:
        ids, session = self._ids(ids), self._session(source)
        rows = np.empty((len(ids), self.programs.vocabulary), np.float32)
        for first in range(0, len(ids), _SCORED_RUN):
            found = session.feed(self.programs.logits, ids[first : first + _SCORED_RUN])
            rows[first : first + _SCORED_RUN] = found.reshape(-1, rows.shape[1])
        return rows

    def surprises(
        self, text: Prompt, source: Prompt | None, sinks: bool
    ) -> tuple[int, Iterator[Array]]:
        """How many tokens will be scored, and minus their log probabilities, a run at a time."""
        check_flag(sinks, "sinks")
        ids, session = (
            [self._start] * self._reads + self._ids(text, any_length=True),
            self._session(source),
        )
        if len(ids) < 2:
            raise InputError("perplexity needs a text of at least two tokens")

        def runs() -> Iterator[Array]:
            done = 0
            while done < len(ids) - 1:
                again: list[int] = []  # What the next window starts with. It is not scored twice.
                if len(session.tokens) == self.context:
                    again = session.shifted([], self.context) if sinks else self._restarted(session)
                for first in range(0, len(again), _SCORED_RUN):
                    run = again[first : first + _SCORED_RUN]
                    session.feed(self.programs.surprises, run, targets=run)
                count = min(_SCORED_RUN, self.context - len(session.tokens), len(ids) - 1 - done)
                run, done = ids[done : done + count + 1], done + count
                yield session.feed(self.programs.surprises, run[:-1], targets=run[1:])

        return len(ids) - 1, runs()

    def inputs(self, ids: list[int]) -> Inputs:
        """What the graph takes for a text, if it has an encoder, as both source and target."""
        return {"source": ids, "ids": [self._start, *ids[:-1]]} if self._reads else {"ids": ids}

    def made_up_ids(self, text: str) -> list[int]:
        """To stand for a sample, for a model with no tokenizer."""
        return random.Random(text).choices(
            range(self.programs.vocabulary), k=min(len(text) // 4, self.context)
        )

    def _session(self, source: Prompt | None) -> Session:
        if (source is None) == self._reads:
            needs = (
                "needs the source (--source) that its encoder reads"
                if self._reads
                else "takes no source"
            )
            raise InputError(f"{self._blueprint.name} {needs}")
        return Session(self.programs, None if source is None else self._ids(source))

    def _resumed(self, ids: list[int]) -> Session:
        """The last chat's session, as far as it agrees with this one."""
        try:
            session = self._last_chat.pop()
        except IndexError:
            return Session(self.programs)
        pairs = enumerate(zip(session.tokens, [*ids[:-1], None], strict=False))
        del session.tokens[next((n for n, (a, b) in pairs if a != b), len(session.tokens)) :]
        return session

    def _restarted(self, session: Session) -> list[int]:
        """A new window has only what the tokenizer puts before any text."""
        lead = len(self._catalogue.tokenizer.spans.single.runs[0]) if self._blueprint.text else 0
        del session.tokens[min(lead + self._reads, self.context - 1) :]
        return []

    def _rendered(self, messages: Any) -> str:
        from graphrt.tasks.generation.template import render  # Jinja is slow to import.

        pipeline = self._blueprint.pipeline
        if not self._usual.chat_template:
            raise ModelError(f"{self._blueprint.name} has no chat template; use generate")
        return render(
            self._usual.chat_template, messages, pipeline.named_tokens, pipeline.check_message
        )

    def _ids(self, prompt: Any, special: bool = True, any_length: bool = False) -> list[int]:
        ids: list[int]
        if isinstance(prompt, str):
            check_text(prompt, "the text")
            if len(prompt) > self.context * _LONGEST_TOKEN and not any_length:
                raise self._too_long(f"{len(prompt):,} characters")
            ids = self._catalogue.tokenizer.whole(prompt, special)
        elif isinstance(prompt, list | tuple) and any(isinstance(each, str) for each in prompt):
            raise InputError("give one prompt here: a text, or its token ids")
        elif isinstance(prompt, Mapping) or prompt is None:
            raise InputError(
                f"a prompt is a text or token ids, not {sketch(prompt)}; see also chat"
            )
        else:
            array, _ = convert(prompt, "a prompt that is not a text", "i32")
            if array.ndim != 1 or not ((array >= 0) & (array < self.programs.vocabulary)).all():
                raise InputError(
                    f"token ids must be one list, each from 0 to {self.programs.vocabulary - 1}"
                )
            ids = array.tolist()
        if not ids:
            raise InputError("the prompt is empty, and this model has no token to begin with")
        if len(ids) > self.context and not any_length:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt has {size}, and the context is {self.context:,} tokens; "
            "shorten it, or raise max_length (-c) if the model allows"
        )
