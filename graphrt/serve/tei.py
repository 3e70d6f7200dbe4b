"""The routes of Hugging Face's text-embeddings-inference."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter
from prometheus_client import generate_latest
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from graphrt.errors import ModelError
from graphrt.formats.tokenizer import Encoded
from graphrt.runtime.chunks import CHUNK_ROWS
from graphrt.serve.limits import MOST_IDS, MOST_LISTED_CHARACTERS, MOST_LISTED_TOKENS
from graphrt.serve.replies import Refusal, invalid, reply
from graphrt.serve.service import (
    Body,
    Many,
    Outcome,
    Service,
    Text,
    embedder,
    listed,
    public_name,
    purpose,
    raw_scorer,
)
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.embedding import choose_prompt
from graphrt.tasks.model import Model
from graphrt.tasks.ranking import best_first
from graphrt.tasks.runner import Task
from graphrt.tasks.texts import Item

router = APIRouter(tags=["text-embeddings-inference"])
Ids = Annotated[Many[int], Field(min_length=1, max_length=MOST_IDS)]
OneOrTwo = Annotated[list[Text], Field(min_length=1, max_length=2)]


class Cutting(Body):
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


class EmbedAll(Cutting):
    inputs: Text | Ids | Many[Text | Ids]
    prompt_name: Text | None = None

    def prefix(self, model: Model) -> str:
        return choose_prompt(model.blueprint.usage, None, self.prompt_name)

    async def items(self, service: Service, model: Model) -> list[Item | Encoded]:
        given = listed(self.inputs)
        service.check_count(len(given))
        if self.prefix(model) and not all(isinstance(x, str) for x in given):
            # As in TEI, ids are spelt out so that the prompt can go before them.
            return await asyncio.to_thread(
                lambda: [x if isinstance(x, str) else _decoded(model, x) for x in given]
            )
        return [x if isinstance(x, str) else self._encoded(model, x) for x in given]

    def _encoded(self, model: Model, ids: list[int]) -> Encoded:
        _check_ids(model, ids)
        kept = ids[-model.max_length :] if self.left else ids[: model.max_length]
        return Encoded(kept, [0] * len(kept), cut=len(kept) < len(ids))


class Embed(EmbedAll):
    normalize: bool | None = True
    dimensions: int | None = None


class PredictOptions(BaseModel):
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


class Predict(Cutting):
    inputs: Text | OneOrTwo | Many[OneOrTwo] = Field(description='["a", "b"] is one pair.')
    raw_scores: bool = False
    parameters: PredictOptions | None = None


class Rerank(Cutting):
    query: Text
    texts: Many[Text]
    raw_scores: bool = False
    return_text: bool = False


class Sentences(BaseModel):
    source_sentence: Text
    sentences: Many[Text]


class SimilarityOptions(Cutting):
    prompt_name: Text | None = None


class Similarity(Body):
    inputs: Sentences
    parameters: SimilarityOptions | None = None


class Tokenize(Body):
    inputs: Text | Many[Text]
    add_special_tokens: bool = True
    prompt_name: Text | None = None


class Decode(Body):
    ids: Ids | Many[Ids]
    skip_special_tokens: bool = True


class Prediction(BaseModel):
    label: str
    score: float


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class Token(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None = Field(description="In UTF-8 bytes.")
    stop: int | None


@router.post("/embed", response_model=list[list[float]])
async def embed(body: Embed, request: Request) -> Response:
    """A vector for each text, or run of token ids."""
    model = Service.of(request).choose(body.model, "embed")
    options = (body.normalize is not False, body.prompt_name, body.dimensions)
    items = await body.items(Service.of(request), model)
    done = await body.run(request, model, items, embedder, *options)
    return done.reply(done.results)


@router.post("/embed_all", response_model=list[list[list[float]]])
async def embed_all(body: EmbedAll, request: Request) -> Response:
    """A vector for each token."""
    model = Service.of(request).choose(body.model, "embed")
    items = await body.items(Service.of(request), model)
    how = (Catalogue.hidden_states, body.prefix(model))
    async with Service.of(request).listings:
        done = await body.run(request, model, items, *how, most_tokens=MOST_LISTED_TOKENS)
        return await asyncio.to_thread(done.reply, done.results)


@router.post("/similarity", response_model=list[float])
async def similarity(body: Similarity, request: Request) -> Response:
    """The cosine of each sentence with the source."""
    service, options = Service.of(request), body.parameters or SimilarityOptions.model_validate({})
    service.check_count(len(body.inputs.sentences))
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    model = service.choose(body.model, "embed")
    done = await options.run(
        request, model, texts, embedder, True, options.prompt_name, None, spare=1
    )
    return done.reply([vector @ done.results[0] for vector in done.results[1:]])


@router.post("/predict", response_model=list[Prediction] | list[list[Prediction]])
async def predict(body: Predict, request: Request) -> Response:
    """Every label's score, best first; a list of those for a batch."""
    given = listed(body.inputs)
    batched = not given or isinstance(given[0], list)
    items = [tuple(x) if len(x) > 1 else x[0] for x in (given if batched else [given])]
    model = Service.of(request).choose(body.model, "classify")
    options = body.parameters or PredictOptions()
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


@router.post("/")
async def usual(body: dict[str, Any], request: Request) -> Response:
    """/embed, /similarity, /predict or /rerank, whichever suits the body and the model."""
    try:
        if "query" in body:
            return await rerank(Rerank.model_validate(body), request)
        if isinstance(body.get("inputs"), dict):
            return await similarity(Similarity.model_validate(body), request)
        if (task := Service.of(request).choose(Body.model_validate(body).model).task) == "embed":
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


@router.post("/tokenize", response_model=list[list[Token]])
async def tokenize(body: Tokenize, request: Request) -> Response:
    """All the tokens of each text, with none cut."""
    service, texts = Service.of(request), listed(body.inputs)
    service.check_count(len(texts))
    blueprint = service.choose(body.model).blueprint
    prefix = choose_prompt(blueprint.usage, None, body.prompt_name)
    if sum(map(len, texts)) > MOST_LISTED_CHARACTERS:
        raise Refusal(
            f"this route takes {MOST_LISTED_CHARACTERS:,} characters at most; send fewer", 422
        )

    def tokens(text: str) -> list[dict[str, Any]]:
        (found,) = blueprint.pipeline.backend.encode_batch(
            [text], add_special_tokens=body.add_special_tokens
        )
        places = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        facts = zip(
            found.ids,
            map(blueprint.pipeline.backend.id_to_token, found.ids),
            found.special_tokens_mask,
            found.offsets,
            strict=True,
        )
        return [
            {"id": number, "text": spelt, "special": True, "start": None, "stop": None}
            if special
            else {
                "id": number,
                "text": text[a:b],
                "special": False,
                "start": places[a],
                "stop": places[b],
            }
            for number, spelt, special, (a, b) in facts
        ]

    return await asyncio.to_thread(lambda: reply([tokens(prefix + text) for text in texts]))


@router.post("/decode", response_model=list[str])
async def decode(body: Decode, request: Request) -> Response:
    """The text of each run of ids."""
    service, runs = Service.of(request), listed(body.ids)
    service.check_count(len(runs))
    model = service.choose(body.model)
    return await asyncio.to_thread(
        lambda: reply([_decoded(model, ids, body.skip_special_tokens) for ids in runs])
    )


@router.get("/info")
async def info(request: Request, model: str | None = None) -> Response:
    """The model and the limits."""
    service = Service.of(request)
    chosen, limits = service.choose(model), service.limits
    labels = {
        "id2label": {str(number): label for number, label in enumerate(chosen.labels)},
        "label2id": {label: number for number, label in enumerate(chosen.labels)},
    }
    pooling = "+".join(chosen.blueprint.usage.pooling).replace("lasttoken", "last_token")
    kinds = {"embed": {"embedding": {"pooling": pooling}}, "score": {"reranker": labels}}
    return reply(
        {
            "model_id": public_name(chosen),
            "served_model_name": public_name(chosen),
            "model_sha": chosen.blueprint.address.revision,
            "model_dtype": chosen.precision.replace("f32", "float32"),
            "model_type": kinds.get(purpose(chosen), {"classifier": labels}),
            "max_concurrent_requests": limits.requests,
            "max_input_length": chosen.max_length,
            "max_batch_tokens": chosen.max_length + CHUNK_ROWS,
            "max_client_batch_size": limits.inputs,
            "auto_truncate": True,
            "tokenization_workers": chosen.threads,
            "version": metadata.version("graphrt"),
        }
    )


@router.get("/health")
@router.get("/ping", include_in_schema=False)
@router.get("/", include_in_schema=False)
async def health(request: Request) -> Response:
    """Empty, or 503 if a model's file was changed under the server."""
    try:
        for model in Service.of(request).models.values():
            model.runner.verify()
    except ModelError:
        return reply({"error": "a model's file has changed", "error_type": "Unhealthy"}, 503)
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    text = generate_latest(Service.of(request).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))


def _decoded(model: Model, ids: list[int], skip_special: bool = True) -> str:
    _check_ids(model, ids)
    return str(model.blueprint.pipeline.backend.decode(ids, skip_special))


def _check_ids(model: Model, ids: list[int]) -> None:
    size = model.tasks.tokenizer.vocabulary_size
    if not 0 <= min(ids) <= max(ids) < size:
        raise Refusal(f"token ids must be from 0 to {size - 1}")
