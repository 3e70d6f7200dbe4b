"""What the routes share: choosing a model, and waiting for its results."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from graphrt.errors import InputError
from graphrt.formats.tokenizer import Encoded
from graphrt.serve.limits import MOST_LISTINGS, Limits
from graphrt.serve.metrics import Metrics
from graphrt.serve.replies import Refusal, reply
from graphrt.serve.scheduler import Order, Scheduler
from graphrt.serve.stepper import Stepper
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.model import Model
from graphrt.tasks.runner import Task
from graphrt.tasks.texts import Item

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Text = Annotated[str, Field(min_length=0)]  # Any constraint has pydantic refuse lone surrogates.
CLIENT_LEFT = 499


class Body(BaseModel):
    model_config = ConfigDict(strict=True)
    model: Text | None = Field(None, description="Which of the served models; see /v1/models.")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    results: list[T]
    tokens: int
    cut: int

    def reply(self, body: Any) -> Response:
        headers = {"x-compute-tokens": str(self.tokens), "x-truncated-inputs": str(self.cut)}
        return reply(body, headers=headers)


class Service:
    def __init__(self, models: Sequence[Model], limits: Limits) -> None:
        self.models = {public_name(model): model for model in models}
        if len(self.models) < len(models):
            raise InputError("two of the models have the same name; rename a file or folder")
        self.limits, self.metrics = limits, Metrics()
        self.scheduler = Scheduler(max(model.threads for model in models), self.metrics)
        self._tasks: dict[tuple[Any, ...], Task[Any]] = {}
        self._catalogue = functools.cache(lambda model, left: replace(model.tasks, cuts_left=left))
        self._inputs = 0
        self.listings = asyncio.Semaphore(MOST_LISTINGS)
        self.stepper = Stepper()
        self.metrics.queue_size.set_function(lambda: self._inputs)

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    def choose(self, name: str | None, task: str | None = None) -> Model:
        """A lone model answers to any name, as TEI's does. With no name, the first that suits."""
        models = list(self.models.values())
        if not name or len(models) == 1:
            return max(models, key=lambda x: (purpose(x) == task, task in x.graph.entries))
        for spell in (
            public_name,
            lambda x: x.blueprint.name,
            lambda x: public_name(x).split("/")[-1],
        ):
            if len(found := [model for model in models if spell(model) == name]) == 1:
                return found[0]
        raise Refusal(f"there is no such model; there are {', '.join(self.models)}", 404, "model")

    async def task(
        self, model: Model, make: Callable[..., Task[T]], *options: Any, left: bool | None = None
    ) -> Task[T]:
        """`make(catalogue, *options)`. It may compile, so at first it runs in another thread."""
        if (key := (model, make, options, left)) not in self._tasks:
            self._tasks[key] = await asyncio.to_thread(
                lambda: make(
                    model.tasks if left is None else self._catalogue(model, left), *options
                )
            )
        return self._tasks[key]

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
        if self._inputs + len(items) > self.limits.queued_inputs:
            raise Refusal("the queue is full; try again soon", 429)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        order = Order(
            model.runner, task, items, lambda: loop.call_soon_threadsafe(ended.set), **rules
        )
        self._inputs += len(items)
        self.scheduler.submit(order)
        try:
            await asyncio.sleep(0)  # Requests that came at the same time join it.
            self.scheduler.start()
            if not order.over:
                await _until(ended, request)
        finally:
            self._inputs -= len(items)
            self.scheduler.withdraw(order)
        if order.error:
            raise order.error
        return Outcome([order.results[n] for n in range(len(items))], order.tokens, order.cut)

    def warm_up(self) -> None:
        """Compile what each model is for, so that no first request waits for that."""
        for model in self.models.values():
            if model.task == "generate":
                model.generate("a", 1)
                continue
            task = _USUAL[purpose(model)](model.tasks)
            model.runner.map(task, [("a", "b") if purpose(model) in ("score", "answer") else "a"])


async def _until(ended: asyncio.Event, request: Request) -> None:
    leaving = asyncio.ensure_future(request.receive())  # The body has come, so only that can.
    leaving.add_done_callback(lambda _: ended.set())
    try:
        await ended.wait()
        if leaving.done():
            raise Refusal("the client left", CLIENT_LEFT)
    finally:
        leaving.cancel()


def listed(given: str | list[Any]) -> list[Any]:
    """A batch, from one text, one run of token ids, or a list of either."""
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


def embedder(
    tasks: Catalogue,
    normalize: bool = True,
    prompt_name: str | None = None,
    size: int | None = None,
) -> Task[Any]:
    return tasks.embed(None, normalize, None, prompt_name, size)[0]


def raw_scorer(tasks: Catalogue) -> Task[float]:
    return tasks.score(raw=True)


_USUAL: dict[str, Callable[[Catalogue], Task[Any]]] = {
    "embed": embedder,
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
