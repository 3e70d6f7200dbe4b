"""TEI's route at /, which huggingface_hub's client uses for every task."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.fields import Body, routes
from graphrt.serve.replies import Refusal, invalid
from graphrt.serve.service import Service
from graphrt.serve.tei.embedding import Embed, Similarity, embed, similarity
from graphrt.serve.tei.scoring import Predict, Rerank, predict, rerank

router = routes("text-embeddings-inference")


@router.post("/")
async def usual(body: dict[str, Any], request: Request) -> Response:
    """/embed, /similarity, /predict or /rerank, whichever suits the body and the model."""
    try:
        if body.get("query") is not None:
            return await rerank(Rerank.model_validate(body), request)
        if isinstance(body.get("inputs"), dict):
            return await similarity(Similarity.model_validate(body), request)
        name = Body.model_validate({"model": body.get("model")}).model
        if (task := Service.of(request).choose(name).task) == "embed":
            return await embed(Embed.model_validate(body), request)
        if task != "classify":
            raise Refusal("this model has a route of its own; /docs lists them", 424)
        # huggingface_hub's client takes the first of a batch, as the hub's own API replies.
        if "hf_hub/" in request.headers.get("user-agent", "") and isinstance(
            body.get("inputs"), str
        ):
            body["inputs"] = [[body["inputs"]]]
        return await predict(Predict.model_validate(body), request)
    except ValidationError as error:
        raise invalid(error.errors()) from None
