"""Share the cores fairly between requests, and let them share batches.

Each thread that comes free takes one chunk: a sequence from each waiting request in turn. So
nothing waits for a batch to fill, and a new request waits for one chunk, not for those before it.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphrt.errors import InputError
from graphrt.formats.tokenizer import Encoded
from graphrt.graph.op import Array
from graphrt.runtime.chunks import CHUNK_ROWS
from graphrt.runtime.pool import Crew
from graphrt.serve.metrics import Metrics
from graphrt.tasks.runner import Runner, Split, Task, about
from graphrt.tasks.texts import Item, likely_tokens

_SHORT = 48  # Tokens.


@dataclass(eq=False)
class Order:
    """One request's work. `done` is called once, from any thread, unless it is withdrawn."""

    runner: Runner
    task: Task[Any]
    items: Sequence[Item | Encoded]
    done: Callable[[], object]
    may_cut: bool = True
    most_tokens: int | None = None
    results: dict[int, Any] = field(default_factory=dict)
    error: BaseException | None = None
    tokens: int = 0
    cut: int = 0
    over: bool = False
    arrived: float | None = field(default_factory=time.perf_counter)  # None once it has begun.
    waiting: deque[Piece] = field(default_factory=deque)


@dataclass(eq=False)
class Reading:
    """One item, on its way."""

    order: Order
    index: int
    split: Split | None = None
    outputs: dict[int, Array] = field(default_factory=dict)


@dataclass(eq=False)
class Piece:
    """One sequence of an item. Until the item has been split, it stands for them all."""

    reading: Reading
    number: int
    cost: float  # In tokens.


class Scheduler:
    def __init__(self, threads: int, metrics: Metrics) -> None:
        self._threads, self._metrics = threads, metrics
        self._changed = threading.Condition(threading.Lock())
        self._orders: deque[Order] = deque()  # Those with pieces waiting.
        self._closed, self._busy = False, 0
        # At least two, so that tokenising a long text holds up nobody else.
        self._workers = [
            threading.Thread(target=self._serve, name="graphrt-server", daemon=True)
            for _ in range(max(threads, 2))
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, order: Order) -> None:
        costs = (len(x.ids) if isinstance(x, Encoded) else likely_tokens(x) for x in order.items)
        order.waiting.extend(Piece(Reading(order, n), 0, cost) for n, cost in enumerate(costs))
        with self._changed:
            self._orders.append(order)

    def start(self) -> None:
        """See to what was submitted. A lone short order runs here, sooner than a thread wakes."""
        with self._changed:
            if self._busy or len(self._orders) != 1 or self._exceeds(_SHORT):
                self._changed.notify()
                return
        self._turn()

    def withdraw(self, order: Order, error: BaseException | None = None) -> bool:
        """Drop what has not been started. False if it was over already."""
        with self._changed:
            if order.waiting:
                self._orders.remove(order)
                order.waiting.clear()
            if order.over:
                return False
            order.error, order.over = error, True
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._orders or self._closed)
                if self._closed:
                    return
                self._busy += 1
            self._turn()
            with self._changed:
                self._busy -= 1

    def _exceeds(self, room: float) -> bool:
        pieces = (piece for order in self._orders for piece in order.waiting)
        return any((room := room - piece.cost) < 0 for piece in pieces)

    def _turn(self) -> None:
        if taken := self._take():
            began = time.perf_counter()
            pieces = [piece for piece in taken if self._guarded(piece, self._prepare)]
            self._metrics.tokenization.observe(time.perf_counter() - began)
            # All threads share the steps of a lone chunk, which is sooner done that way.
            alone = self._busy <= 1 and not self._orders
            live = [piece for piece in pieces if not piece.reading.order.over]
            self._forward(live, Crew(self._threads if alone else 1))

    def _take(self) -> list[Piece]:
        """A chunk, of the orders that have the same program as the one whose turn it is."""
        taken: list[Piece] = []
        room, passed = float(CHUNK_ROWS), []
        with self._changed:
            program = self._orders[0].task.executable if self._orders else None
            while self._orders and room > 0:
                if (order := self._orders.popleft()).task.executable is not program:
                    passed.append(order)
                    continue
                taken.append(order.waiting.popleft())
                room -= taken[-1].cost
                if order.waiting:
                    self._orders.append(order)
                if order.arrived:
                    self._metrics.queued.observe(time.perf_counter() - order.arrived)
                    order.arrived = None
            self._orders.extendleft(reversed(passed))
            self._changed.notify(bool(self._orders))
        return taken

    def _prepare(self, piece: Piece) -> bool:
        """Split its item if need be, and queue any further windows. False if it has none to run."""
        reading, order = piece.reading, piece.reading.order
        if reading.split:
            return True
        split = reading.split = about(reading.index, order.task.split, order.items[reading.index])
        if split.cut and not order.may_cut:
            raise InputError(
                f"item {reading.index} has more than {order.runner.max_length} tokens; "
                "shorten it, or set truncate"
            )
        sizes = [len(each["ids"]) for each in split.sequences]
        with self._changed:
            order.tokens, order.cut = order.tokens + sum(sizes), order.cut + split.cut
            if len(sizes) > 1 and not order.over:
                self._orders.extend([] if order.waiting else [order])
                order.waiting.extendleft(Piece(reading, n, sizes[n]) for n in range(1, len(sizes)))
                self._changed.notify()
        if order.most_tokens and order.tokens > order.most_tokens:
            raise InputError(
                f"this route takes {order.most_tokens:,} tokens at most; split the work"
            )
        if not sizes:
            self._conclude(reading, split)
        return bool(sizes)

    def _forward(self, pieces: list[Piece], crew: Crew) -> None:
        if not pieces:
            return
        order, began = pieces[0].reading.order, time.perf_counter()
        batch = [x.reading.split.sequences[x.number] for x in pieces if x.reading.split]
        owners = [piece.reading.index for piece in pieces]
        try:
            outputs = order.runner.forward(order.task.executable, batch, owners, crew)
        except BaseException as error:
            orders = dict.fromkeys(piece.reading.order for piece in pieces)
            if len(orders) == 1:
                self._finish(orders.popitem()[0], error)
            for each in orders:  # Only the request that is at fault may fail.
                self._forward([piece for piece in pieces if piece.reading.order is each], crew)
            return
        self._metrics.batch(batch, time.perf_counter() - began)
        for piece, output in zip(pieces, outputs, strict=True):
            self._guarded(piece, self._deliver, output)

    def _deliver(self, piece: Piece, output: Array) -> None:
        reading, split = piece.reading, piece.reading.split
        assert split is not None
        output = split.condense(output)
        with self._changed:
            reading.outputs[piece.number] = output
            whole = len(reading.outputs) == len(split.sequences)
        if whole:
            self._conclude(reading, split)

    def _conclude(self, reading: Reading, split: Split) -> None:
        order, outputs = reading.order, [reading.outputs[n] for n in range(len(reading.outputs))]
        order.results[reading.index] = order.task.join(split.plan, outputs)
        if len(order.results) == len(order.items):
            self._finish(order, None)

    def _guarded(self, piece: Piece, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(piece, *arguments)
        except BaseException as error:  # A tokenizer's panic is no Exception.
            return self._finish(piece.reading.order, error)

    def _finish(self, order: Order, error: BaseException | None) -> None:
        if self.withdraw(order, error):
            order.done()
