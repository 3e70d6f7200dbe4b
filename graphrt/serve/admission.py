"""Admission control: what the requests in progress hold, and whether there is room for more."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from starlette.requests import Request

from graphrt.serve.limits import UNSENT_BYTES, Limits
from graphrt.serve.replies import Refusal

_SIZE_CLASSES = 10


@dataclass(eq=False)
class Budget:
    """A request may always have `allowance`, so that large ones cannot lock small ones out."""

    limit: int
    allowance: float
    refusal: str
    used: int = 0


class Load:
    """Only the event loop's thread uses it."""

    def __init__(self, limits: Limits) -> None:
        def shared(limit: int, refusal: str) -> Budget:
            return Budget(limit, limit / max(limits.requests, Limits.requests), refusal)

        self.requests = Budget(limits.requests, 0, f"{limits.requests:,} requests are in progress")
        self.bodies = shared(limits.held_bytes, "too many large requests are in progress")
        self.inputs = shared(limits.queued_inputs, "the queue is full")
        self.replies = shared(UNSENT_BYTES, "too many large replies are waiting to be read")
        self._slots = [asyncio.Semaphore(2**n) for n in range(_SIZE_CLASSES)]

    def slots(self, share: float) -> asyncio.Semaphore:
        """For work that takes this share of the most that its route allows.

        Work of a quarter the size has twice the slots. So all of it together takes at most twice
        the memory of the largest, and a request waits only for others of its own size.
        """
        quarterings = int(-math.log(max(share, 1e-9), 4))
        return self._slots[min(max(quarterings, 0), _SIZE_CLASSES - 1)]

    def check_replies(self, share: float) -> None:
        """A reply's size is known only once it is made, so this is asked before the work."""
        replies = self.replies
        if replies.used > replies.limit and share * replies.limit > replies.allowance:
            raise _busy(replies)


class Claim:
    """One request's part of the load. The gate releases it when the reply has left."""

    def __init__(self) -> None:
        self._held = Counter[Budget]()

    @staticmethod
    def of(request: Request) -> Claim:
        claim: Claim = request.scope["claim"]
        return claim

    def take(self, budget: Budget, amount: int) -> None:
        """A request that is alone is never refused, as trying again could not help it."""
        held = self._held[budget]
        full = budget.used + amount > budget.limit and budget.used > held
        if full and held + amount > budget.allowance:
            raise _busy(budget)
        self.add(budget, amount)

    def add(self, budget: Budget, amount: int) -> None:
        budget.used += amount
        self._held[budget] += amount

    def release(self, budget: Budget) -> None:
        budget.used -= self._held.pop(budget, 0)

    def close(self) -> None:
        for budget in list(self._held):
            self.release(budget)


def most_tokens(texts: Iterable[str]) -> int:
    """About the most that these could have, before they are tokenised: one for each byte."""
    return sum(2 + len(text if text.isascii() else text.encode()) for text in texts)


def _busy(budget: Budget) -> Refusal:
    return Refusal(f"{budget.refusal}; try again soon", 429)
