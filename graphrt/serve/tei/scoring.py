"""TEI's routes for classifiers and cross-encoders."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from graphrt.serve.fields import Fields, Many, Text, listed, routes
from graphrt.serve.replies import Refusal
from graphrt.serve.service import Service, raw_scorer
from graphrt.serve.tei.requests import Cutting, Hosted
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.ranking import best_first

router = routes("text-embeddings-inference")
OneOrTwo = Annotated[list[Text], Field(min_length=1, max_length=2)]


class PredictOptions(Fields):
    """Those of huggingface_hub's `text_classification`."""

    function_to_apply: Literal["none", "sigmoid", "softmax"] | None = None
    top_k: PositiveInt | None = None

    def ranked(self, scores: dict[str, float]) -> list[dict[str, Any]]:
        """`scores` are logits if there is a function to apply."""
        if self.function_to_apply == "sigmoid":
            scores = {label: sigmoid(x) for label, x in scores.items()}
        elif self.function_to_apply == "softmax":
            total = float(np.logaddexp.reduce(list(scores.values())))
            scores = {label: math.exp(x - total) for label, x in scores.items()}
        best = sorted(scores, key=lambda label: -scores[label])[: self.top_k]
        return [{"label": label, "score": scores[label]} for label in best]


class Predict(Cutting, Hosted):
    inputs: Text | OneOrTwo | Many[OneOrTwo] = Field(description='["a", "b"] is one pair.')
    raw_scores: bool = False
    parameters: PredictOptions | None = None


class Rerank(Cutting, Hosted):
    query: Text
    texts: Many[Text]
    raw_scores: bool = False
    return_text: bool = False


class Prediction(BaseModel):
    label: str
    score: float


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


@router.post("/predict", response_model=list[Prediction] | list[list[Prediction]])
async def predict(body: Predict, request: Request) -> Response:
    """Every label's score, best first; a list of those for a batch."""
    given = listed(body.inputs)
    batched = not given or isinstance(given[0], list)
    items = [tuple(x) if len(x) > 1 else x[0] for x in (given if batched else [given])]
    model = Service.of(request).choose(body.model, "classify")
    options = body.parameters or PredictOptions()
    if body.raw_scores and options.function_to_apply not in (None, "none"):
        raise Refusal("give raw_scores or function_to_apply, not both")
    raw = body.raw_scores or options.function_to_apply is not None
    done = await body.run(request, model, items, Catalogue.classify, raw)
    ranked = [options.ranked(x.scores) for x in done.results]
    return done.reply(ranked if batched else ranked[0])


@router.post("/rerank", response_model=list[Rank])
async def rerank(body: Rerank, request: Request) -> Response:
    """A cross-encoder's scores, best first: the sigmoid of its logit, unless `raw_scores`."""
    model = Service.of(request).choose(body.model, "score")
    done = await body.run(request, model, [(body.query, text) for text in body.texts], raw_scorer)
    return done.reply(
        [
            {"index": x.index, "score": x.score if body.raw_scores else sigmoid(x.score)}
            | ({"text": body.texts[x.index]} if body.return_text else {})
            for x in best_first(done.results)
        ]
    )


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))
