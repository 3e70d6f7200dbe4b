"""Replies, and refusals in the form that each route's clients expect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from starlette.responses import Response

_TEI_TYPES = {400: "Empty", 424: "Backend", 429: "Overloaded", 500: "Backend"}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}
CLIENT_LEFT = 499
UNSUPPORTED = "unsupported"  # The type of a pydantic error whose context names a `field`.


class Refusal(Exception):
    """A `status` of None is whichever the route's protocol has for a bad request."""

    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def reply(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        message, status = str(self), self.status
        body: dict[str, Any]
        if path.endswith(("/v1/rerank", "/v2/rerank")):
            status, body = status or 400, {"message": message}
        elif path.startswith(("/v1/", "/embeddings")):
            status = status or 400
            kind = _OPENAI_TYPES.get(status, "invalid_request_error")
            body = {"error": {"message": message, "type": kind, "param": self.param, "code": None}}
        else:
            status = status or 422
            body = {"error": message, "error_type": _TEI_TYPES.get(status, "Validation")}
        return reply(body, status, headers or _HEADERS.get(status))


def reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, status, headers, "application/json")


def invalid(errors: Sequence[Any]) -> Refusal:
    """From pydantic's errors. Of a union's many, the one that got furthest says most."""
    error = max(errors, key=lambda each: (each["type"] == UNSUPPORTED, len(each["loc"])))
    if error["type"] == "json_invalid":
        return Refusal(f"the body is not JSON: {error['ctx']['error']}")
    parts = [x for x in error["loc"] if isinstance(x, int) or x.isidentifier()]
    names = [quoted(str(x)) for x in parts if x not in ("body", "str", "int")]
    place = ".".join(names + ([error["ctx"]["field"]] if error["type"] == UNSUPPORTED else []))
    return Refusal(f"{place or 'the body'}: {error['msg']}", param=place.partition(".")[0] or None)


def quoted(name: str) -> str:
    """A client's word, short enough for a message and with no lone surrogates."""
    return name[:99].encode(errors="backslashreplace").decode()
