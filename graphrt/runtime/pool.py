"""One pool of helper threads for the whole process.

A caller always works on its own call. It posts offers, and idle helpers take them up: first to
carry whole chunks of a batch, then to share the steps of the chunks that are still running.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphrt.codegen.abi import NO_LINGERING
from graphrt.errors import Error
from graphrt.runtime.system import around_fork

Item = TypeVar("Item")
Result = TypeVar("Result")


class Crew:
    """The threads that one call may use: the caller, and as many helpers as there are seats."""

    def __init__(self, threads: int) -> None:
        self.threads, self.seats = threads, threads - 1


@dataclass(eq=False)
class Offer:
    crew: Crew
    help: Callable[[int], None]  # Takes the latest serial; returns when nothing is left to start.
    error: BaseException | None = None  # A helper's, for the owner to raise.


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._offers: list[Offer] = []
        self._helpers = self._serial = 0
        self._bell = ctypes.c_int64()
        self.bell_address = ctypes.addressof(self._bell)

    def post(self, offer: Offer) -> int:
        """Returns the offer's serial. Writing that to the bell calls in lingering helpers."""
        with self._changed:
            while self._helpers < offer.crew.threads - 1:
                try:
                    threading.Thread(target=self._serve, name="graphrt", daemon=True).start()
                except (RuntimeError, MemoryError):  # The system has no more; no job needs any.
                    break
                self._helpers += 1
            self._offers.append(offer)
            self._serial += 1
            self._changed.notify_all()
            return self._serial

    def withdraw(self, offer: Offer) -> None:
        """For its owner, to whom this passes on what a helper raised."""
        with self._changed:
            self._drop(offer)
        if offer.error:
            raise offer.error

    def _drop(self, offer: Offer) -> None:
        if offer in self._offers:
            self._offers.remove(offer)

    def _serve(self) -> None:
        while True:
            self._help_once()  # A call of its own, so that an idle helper holds on to nothing.

    def _help_once(self) -> None:
        with self._changed:
            while not (offer := next((o for o in self._offers if o.crew.seats), None)):
                self._changed.wait()
            offer.crew.seats -= 1
            heard = self._serial
        try:
            offer.help(heard)
        except (Error, MemoryError):  # No memory for this thread: the owner manages alone.
            pass
        except BaseException as error:
            offer.error = error
        with self._changed:
            offer.crew.seats += 1
            self._drop(offer)

    def map(
        self, function: Callable[[Item, Crew], Result], items: Sequence[Item], threads: int
    ) -> list[Result]:
        """`function` of each item, in order. If some fail, the earliest one's error is raised."""
        crew = Crew(threads)
        if threads == 1 or len(items) < 2:
            return [function(item, crew) for item in items]
        results: list[Any] = [None] * len(items)
        errors: dict[int, BaseException] = {}
        waiting = list(reversed(range(len(items))))
        helping = 0

        def carry(caught: type[BaseException]) -> None:
            while not errors:
                try:
                    index = waiting.pop()
                except IndexError:
                    return
                try:
                    results[index] = function(items[index], crew)
                except caught as error:
                    errors[index] = error

        def help(_: int) -> None:
            nonlocal helping
            with self._changed:
                helping += 1
            try:
                carry(BaseException)  # A Rust panic, for one, is no Exception.
            finally:
                with self._changed:
                    helping -= 1
                    self._changed.notify_all()

        offer = Offer(crew, help)
        try:
            self._bell.value = self.post(offer)
            carry(Exception)
        finally:  # Also on Ctrl-C, which so waits for one chunk at most.
            waiting.clear()
            with self._changed:
                self._drop(offer)
            self._join(crew, lambda: not helping)
        if errors:
            raise errors[min(errors)]
        return results

    def _join(self, crew: Crew, done: Callable[[], bool]) -> None:
        """Help with a crew's own offers until it is done."""
        while True:
            with self._changed:
                while not (offer := next((o for o in self._offers if o.crew is crew), None)):
                    if done():
                        return
                    self._changed.wait()
            offer.help(NO_LINGERING)
            with self._changed:
                self._drop(offer)


POOL = Pool()
around_fork(after_in_child=POOL.reset)  # A child has none of its parent's threads.
