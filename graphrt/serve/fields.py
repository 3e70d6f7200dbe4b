"""Requests' fields and query parameters. Each takes effect, is harmless, or is refused by name."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.origins import is_open
from graphrt.serve.replies import UNSUPPORTED, Refusal, quoted

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Text = Annotated[str, Field(min_length=0)]  # Any constraint has pydantic refuse lone surrogates.

_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "A refusal with its cause, in the form of the route's protocol."}
}
_HARMLESS_PARAMETERS = ("api-version", "_")  # Azure's clients add one, and jQuery the other.


class Fields(BaseModel):
    """A JSON object. A null is the same as leaving its field out, unless the field allows None."""

    model_config = ConfigDict(strict=True)
    # Fields of the protocol that are not implemented. The first cannot change a result; the second
    # cannot if they have one of these values.
    harmless: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    hints: ClassVar[Mapping[str, str]] = {}  # What to do instead of sending a field.

    @model_validator(mode="before")
    @classmethod
    def _account_for_all(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = cls.model_fields, {}
        for name, value in given.items():
            if name in known:
                if value is not None or type(None) in get_args(known[name].annotation):
                    kept[name] = value
            elif value is not None and name not in cls.harmless:
                cls._check_neutral(name, value)
        return kept

    @classmethod
    def _check_neutral(cls, name: str, value: Any) -> None:
        values = cls.neutral.get(name, ())
        # In Python 0 == False, but `logprobs: 0` asks for something and `logprobs: false` does not.
        if any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in values):
            return
        if values:
            why = f"only {' or '.join(map(json.dumps, values))} is supported"
        else:
            remedy = cls.hints.get(name) or f"the fields here are {', '.join(cls.model_fields)}"
            why = f"this is not supported; {remedy}"
        raise PydanticCustomError(UNSUPPORTED, "{why}", {"why": why, "field": quoted(name)})


class Body(Fields):
    model: Text | None = Field(None, description="Which of the served models; see /v1/models.")


def routes(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_Route, responses=_REFUSALS)


def listed(given: str | list[Any]) -> list[Any]:
    """A batch, from one text, one run of token ids, or a list of either."""
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


class _Route(APIRoute):
    """FastAPI would drop unknown parameters, a GET's body, and the first of a repeated name."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = {each.alias for each in self.dependant.query_params} | {*_HARMLESS_PARAMETERS}
        # Monitors add parameters of their own to a probe, to get past caches.
        is_probe = "GET" in (self.methods or ()) and is_open(self.path)

        async def checked(request: Request) -> Response:
            checks = request.scope["query_string"] and not is_probe
            for name in request.query_params if checks else ():
                if name not in known or len(request.query_params.getlist(name)) > 1:
                    fault = "is given twice" if name in known else "is not supported here"
                    raise Refusal(f"the query parameter {quoted(name)} {fault}", param=quoted(name))
            if request.method == "GET" and int(request.headers.get("content-length", 0)):
                raise Refusal("a GET takes no body")
            return await handle(_Request(request.scope, request.receive))

        return checked


class _Request(Request):
    async def json(self) -> Any:
        return _DECODER.decode((await self.body()).decode("utf-8-sig"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise HTTPException(400, f"{quoted(name)}: this is given twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
