"""Generate all requests' texts side by side. No client, however slowly it reads, holds that up."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from graphrt.errors import Error
from graphrt.serve.limits import MOST_SESSIONS
from graphrt.tasks.generation.completion import Completion, advance

Step = tuple[int, str, str]  # A prompt's number, more of its text, and why that has ended, if so.


@dataclass(eq=False)
class _Request:
    waiting: deque[tuple[int, Completion]]
    running: dict[Completion, int] = field(default_factory=dict)
    steps: asyncio.Queue[Step | BaseException] = field(default_factory=asyncio.Queue)

    def report(self, completion: Completion, result: str | BaseException) -> None:
        if isinstance(result, BaseException):
            self.steps.put_nowait(result)
        else:
            self.steps.put_nowait((self.running[completion], result, completion.reason))
        if isinstance(result, BaseException) or completion.reason:
            del self.running[completion]


class Stepper:
    def __init__(self) -> None:
        self._requests: list[_Request] = []
        self._driver: asyncio.Task[None] | None = None

    async def steps(self, completions: Sequence[Completion]) -> AsyncGenerator[Step]:
        """Closing this drops whatever is unfinished."""
        request, left = _Request(deque(enumerate(completions))), len(completions)
        self._requests.append(request)
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            while left:
                if isinstance(step := await request.steps.get(), BaseException):
                    raise step
                left -= bool(step[2])
                yield step
        finally:
            self._requests.remove(request)

    async def _drive(self) -> None:
        while owners := self._admitted():
            for programs in dict.fromkeys(each.programs for each in owners):
                group = [each for each in owners if each.programs is programs]
                for each, result in zip(group, await asyncio.to_thread(_tried, group), strict=True):
                    owners[each].report(each, result)

    def _admitted(self) -> dict[Completion, _Request]:
        """The oldest requests each have a text running, and more while there is room."""
        requests = [each for each in self._requests if each.running or each.waiting][:MOST_SESSIONS]
        for request in sorted(requests, key=lambda each: len(each.running)):
            while request.waiting and (
                not request.running or sum(len(x.running) or 1 for x in requests) < MOST_SESSIONS
            ):
                number, completion = request.waiting.popleft()
                request.running[completion] = number
        return {each: request for request in requests for each in request.running}


def _tried(group: Sequence[Completion]) -> Sequence[str | BaseException]:
    try:
        return advance(group)
    except Error as error:  # None has moved, and only the one that is at fault may fail.
        return [error] if len(group) == 1 else [_tried([each])[0] for each in group]
    except BaseException as error:
        return [error] * len(group)
