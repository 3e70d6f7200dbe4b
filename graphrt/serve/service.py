"""What the routes share: choosing a model, and waiting for its results."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from graphrt.errors import InputError
from graphrt.formats.tokenizer import Encoded
from graphrt.serve.admission import Claim, Load
from graphrt.serve.limits import Limits
from graphrt.serve.metrics import Metrics
from graphrt.serve.prompts import EmbeddingDefaults, Prompted
from graphrt.serve.replies import CLIENT_LEFT, Refusal, reply
from graphrt.serve.scheduler import Order, Scheduler
from graphrt.serve.stepper import Stepper
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.model import Model
from graphrt.tasks.runner import Task
from graphrt.tasks.texts import Item

T = TypeVar("T")
_KEPT_TASKS = 256  # Clients choose their options, such as prompts, so there is no end to them.


@dataclass(frozen=True)
class Outcome(Generic[T]):
    results: list[T]
    tokens: int
    cut: int

    def reply(self, body: Any) -> Response:
        headers = {"x-compute-tokens": str(self.tokens), "x-truncated-inputs": str(self.cut)}
        return reply(body, headers=headers)


class Service:
    def __init__(
        self, models: Sequence[Model], limits: Limits, defaults: EmbeddingDefaults
    ) -> None:
        self.models = {public_name(model): model for model in models}
        if len(self.models) < len(models):
            raise InputError("two of the models have the same name; rename a file or folder")
        self.limits, self.defaults = limits, defaults
        self.load, self.metrics = Load(limits), Metrics()
        self._check_defaults()
        self.scheduler = Scheduler(max(model.threads for model in models), self.metrics)
        self._tasks: dict[tuple[Any, ...], Any] = {}
        self._catalogue = functools.cache(lambda model, left: replace(model.tasks, cuts_left=left))
        self.stepper = Stepper()
        self.metrics.queue_size.set_function(lambda: self.load.inputs.used)

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    def choose(self, name: str | None, task: str | None = None) -> Model:
        """A lone model answers to any name, as TEI's does. With no name, the first that suits."""
        models = list(self.models.values())
        if not name or len(models) == 1:
            return max(models, key=lambda x: (purpose(x) == task, _can(x, task)))
        for spell in (
            public_name,
            lambda x: x.blueprint.name,
            lambda x: public_name(x).split("/")[-1],
        ):
            if len(found := [model for model in models if spell(model) == name]) == 1:
                return found[0]
        raise Refusal(f"there is no such model; there are {', '.join(self.models)}", 404, "model")

    async def task(
        self, model: Model, make: Callable[..., T], *options: Any, left: bool | None = None
    ) -> T:
        """`make(catalogue, *options)`. It may compile, so at first it runs in another thread."""
        if (key := (model, make, options, left)) not in self._tasks:
            self._tasks[key] = await asyncio.to_thread(
                lambda: make(
                    model.tasks if left is None else self._catalogue(model, left), *options
                )
            )
            if len(self._tasks) > _KEPT_TASKS:
                del self._tasks[next(x for x in self._tasks if x != key)]
        made: T = self._tasks[key]
        return made

    def prefix(self, model: Model, asked: Prompted) -> str:
        defaults = self.defaults if self._embeds(model) else EmbeddingDefaults()
        return asked.prefix(model.blueprint.usage, defaults)

    def embedding(
        self, model: Model, asked: Prompted, normalize: bool = True, size: int | None = None
    ) -> tuple[Any, ...]:
        """The arguments for `task`, after the model."""
        return _embedder, self.defaults.pooling, normalize, self.prefix(model, asked), size

    def public(self, message: str) -> str:
        """Without the models' paths."""
        for model in self.models.values():
            for private in (str(model.blueprint.path), model.blueprint.name):
                message = (
                    message.replace(private, public_name(model)) if os.sep in private else message
                )
        return message

    def check_count(self, count: int) -> None:
        if not count:
            raise Refusal("there are no inputs", 400)
        if count > self.limits.inputs:
            raise Refusal(f"{count:,} inputs are more than the limit, {self.limits.inputs:,}", 422)

    def enqueue(self, request: Request, count: int) -> None:
        """Count a request's inputs among those in progress."""
        self.load.check_replies(count / self.load.inputs.limit)
        Claim.of(request).take(self.load.inputs, count)

    @contextlib.asynccontextmanager
    async def slot(self, request: Request, share: float) -> AsyncIterator[None]:
        """For work whose memory grows with each token: this share of the most that may be asked."""
        slots = self.load.slots(share)
        await (unless_left(request, slots.acquire()) if slots.locked() else slots.acquire())
        try:
            self.load.check_replies(share)
            yield
        finally:
            slots.release()

    async def run(
        self,
        request: Request,
        model: Model,
        task: Task[T],
        items: Sequence[Item | Encoded],
        spare: int = 0,
        **rules: Any,
    ) -> Outcome[T]:
        """`spare` items are the route's own, and not among the client's inputs."""
        self.check_count(len(items) - spare)
        self.enqueue(request, len(items))
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        order = Order(
            model.runner, task, items, lambda: loop.call_soon_threadsafe(ended.set), **rules
        )
        self.scheduler.submit(order)
        try:
            await asyncio.sleep(0)  # Requests that came at the same time join it.
            self.scheduler.start()
            if not order.over:
                await unless_left(request, ended.wait())
        finally:
            Claim.of(request).release(self.load.inputs)
            self.scheduler.withdraw(order)
        if order.error:
            try:
                raise order.error
            finally:  # Or its traceback would hold the whole request, in a cycle.
                order.error = None
        return Outcome([order.results[n] for n in range(len(items))], order.tokens, order.cut)

    def warm_up(self) -> None:
        """Compile what each model is for, so that no first request waits for that."""
        for model in self.models.values():
            if self._embeds(model):
                make, *options = self.embedding(model, Prompted())
                model.runner.map(make(model.tasks, *options), ["a"])
            if model.task == "generate":
                model.generate("a", 1)
            elif (usual := purpose(model)) != "embed":
                item = ("a", "b") if usual in ("score", "answer") else "a"
                model.runner.map(_USUAL[usual](model.tasks), [item])

    def _embeds(self, model: Model) -> bool:
        """Whether it is served for its vectors, so that the defaults for embedding are for it."""
        pooled = self.defaults.pooling is not None and "embed" in model.graph.entries
        return pooled or purpose(model) == "embed"

    def _check_defaults(self) -> None:
        if self.defaults != EmbeddingDefaults() and not any(
            map(self._embeds, self.models.values())
        ):
            raise InputError(
                "--pooling, --default-prompt and --default-prompt-name are for embedding, "
                "and no model here is served for that"
            )


async def unless_left(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. Its body has come, so nothing else can."""
    try:
        async with asyncio.timeout(None) as stop:

            async def watch() -> None:
                await request.receive()
                stop.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        raise Refusal("the client left", CLIENT_LEFT) from None


def _can(model: Model, task: str | None) -> bool:
    meaningless = task == "embed" and model.blueprint.usage.cross_encoder
    return task in model.graph.entries and not meaningless


def _embedder(
    tasks: Catalogue, pooling: str | None, normalize: bool, prefix: str, size: int | None
) -> Task[Any]:
    return tasks.embed(pooling, normalize, prefix, None, size)[0]


def raw_scorer(tasks: Catalogue) -> Task[float]:
    return tasks.score(raw=True)


_USUAL: dict[str, Callable[[Catalogue], Task[Any]]] = {
    "score": raw_scorer,
    "classify": Catalogue.classify,
    "tag": Catalogue.tag,
    "answer": Catalogue.answer,
}


def purpose(model: Model) -> str:
    return "score" if "score" in model.graph.entries else model.task


def public_name(model: Model) -> str:
    """A hub name, or the last part of a path: its folders are not the clients' business."""
    address = model.blueprint.address
    return address.model if address.revision else PurePath(os.path.normpath(address.model)).name
