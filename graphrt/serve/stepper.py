"""Let the texts that are being generated take each step together, on all the cores."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from graphrt.errors import Error
from graphrt.tasks.generation.completion import Completion, advance


class Stepper:
    def __init__(self) -> None:
        self._waiting: dict[Completion, asyncio.Future[str]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def step(self, completion: Completion) -> str:
        """What its next step adds. The work is a task of its own, which no client can cancel."""
        future = self._waiting[completion] = asyncio.Future[str]()
        if not self._driver or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await future

    async def _drive(self) -> None:
        while self._waiting:
            programs = next(iter(self._waiting)).programs
            group = [each for each in self._waiting if each.programs is programs]
            futures = [self._waiting.pop(each) for each in group]
            for future, result in zip(futures, await asyncio.to_thread(_tried, group), strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            await asyncio.sleep(0)  # Those that were answered ask again, and so stay together.


def _tried(group: Sequence[Completion]) -> Sequence[str | Exception]:
    try:
        return advance(group)
    except Error as error:  # None has moved, and only the one that is at fault may fail.
        return [error] if len(group) == 1 else [_tried([each])[0] for each in group]
    except Exception as error:
        return [error] * len(group)
