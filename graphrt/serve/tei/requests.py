"""What TEI's requests have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from starlette.requests import Request

from graphrt.formats.tokenizer import Encoded
from graphrt.serve.fields import Body, Fields
from graphrt.serve.replies import Refusal
from graphrt.serve.service import Outcome, Service
from graphrt.tasks.model import Model
from graphrt.tasks.runner import Task
from graphrt.tasks.texts import Item


class _HostedOptions(Fields):
    harmless = ("wait_for_model", "use_cache", "use_gpu")
    hints: ClassVar = {"normalize": "give it beside inputs"}


class Hosted(Body):
    """With what clients of Hugging Face's own API add."""

    options: SkipJsonSchema[_HostedOptions | None] = None
    neutral: ClassVar = {"parameters": ({},), "encoding_format": ("float",)}
    hints: ClassVar = {
        "input": "that is for /v1/embeddings; here it is inputs",
        "documents": "that is for Cohere's /v1/rerank and /v2/rerank; /rerank takes texts",
        "top_n": "that is for Cohere's /v1/rerank and /v2/rerank",
    }


class Cutting(Fields):
    truncate: bool | None = Field(None, description="If false, a long text is refused, not cut.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    async def run(
        self,
        request: Request,
        model: Model,
        items: Sequence[Item | Encoded],
        *how: Any,
        **rules: Any,
    ) -> Outcome[Any]:
        if blank := [n for n, item in enumerate(items) if item in ("", ("", ""))]:
            raise Refusal(f"item {blank[0]} is empty", 400)
        service = Service.of(request)
        task: Task[Any] = await service.task(model, *how, left=self.left)
        return await service.run(
            request, model, task, items, may_cut=self.truncate is not False, **rules
        )

    @property
    def left(self) -> bool | None:
        return self.truncation_direction.lower() == "left" if self.truncation_direction else None
