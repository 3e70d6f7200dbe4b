"""TEI's routes that give or compare vectors."""

from __future__ import annotations

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from graphrt.formats.tokenizer import Encoded
from graphrt.serve.admission import most_tokens
from graphrt.serve.fields import Fields, Many, Text, listed, routes
from graphrt.serve.limits import (
    MOST_STATE_NUMBERS,
    MOST_STATES,
)
from graphrt.serve.prompts import Prompted
from graphrt.serve.service import Service
from graphrt.serve.tei.requests import Cutting, Hosted
from graphrt.serve.tei.tokens import Ids, check_ids, decoded
from graphrt.tasks.catalogue import Catalogue
from graphrt.tasks.model import Model
from graphrt.tasks.readouts import Readout

router = routes("text-embeddings-inference")


class EmbedAll(Cutting, Prompted, Hosted):
    inputs: Text | Ids | Many[Text | Ids]

    async def items(self, request: Request, model: Model) -> list[str | Encoded]:
        service, given = Service.of(request), listed(self.inputs)
        service.check_count(len(given))
        if service.prefix(model, self) and not all(isinstance(x, str) for x in given):
            # As in TEI, ids are spelt out so that the prompt can go before them.
            async with service.slot(request, sum(map(len, given)) / service.limits.values):
                return await asyncio.to_thread(
                    lambda: [x if isinstance(x, str) else decoded(model, x) for x in given]
                )
        return [x if isinstance(x, str) else self._encoded(model, x) for x in given]

    def _encoded(self, model: Model, ids: list[int]) -> Encoded:
        check_ids(model, ids)
        left = model.blueprint.pipeline.cuts_left if self.left is None else self.left
        kept = ids[-model.max_length :] if left else ids[: model.max_length]
        return Encoded(kept, [0] * len(kept), cut=len(kept) < len(ids))


class Embed(EmbedAll):
    normalize: bool = True
    dimensions: int | None = None


class Sentences(Fields):
    source_sentence: Text
    sentences: Many[Text]


class SimilarityOptions(Cutting, Prompted):
    pass


class Similarity(Hosted):
    inputs: Sentences
    parameters: SimilarityOptions | None = None


@router.post("/embed", response_model=list[list[float]])
async def embed(body: Embed, request: Request) -> Response:
    """A vector for each text, or run of token ids."""
    service = Service.of(request)
    model = service.choose(body.model, "embed")
    how = service.embedding(model, body, body.normalize, body.dimensions)
    done = await body.run(request, model, await body.items(request, model), *how)
    return done.reply(done.results)


@router.post("/embed_all", response_model=list[list[list[float]]])
async def embed_all(body: EmbedAll, request: Request) -> Response:
    """A vector for each token."""
    service = Service.of(request)
    model = service.choose(body.model, "embed")
    items, prefix = await body.items(request, model), service.prefix(model, body)
    most = await service.task(model, _most_states, service.defaults.pooling)
    sizes = (len(x.ids) if isinstance(x, Encoded) else most_tokens([prefix, x]) for x in items)
    async with service.slot(request, sum(min(x, model.max_length) for x in sizes) / most):
        how = (Catalogue.hidden_states, prefix)
        done = await body.run(request, model, items, *how, most_tokens=most)
        return await asyncio.to_thread(done.reply, done.results)


@router.post("/similarity", response_model=list[float])
async def similarity(body: Similarity, request: Request) -> Response:
    """The cosine of each sentence with the source."""
    service, options = Service.of(request), body.parameters or SimilarityOptions.model_validate({})
    service.check_count(len(body.inputs.sentences))
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    model = service.choose(body.model, "embed")
    done = await options.run(request, model, texts, *service.embedding(model, options), spare=1)
    return done.reply([vector @ done.results[0] for vector in done.results[1:]])


def _most_states(tasks: Catalogue, pooling: str | None) -> int:
    """How many tokens' vectors one request may have."""
    if "embed" in tasks.blueprint.graph.entries:
        tasks.readouts.embed(pooling)  # It refuses a model whose vectors mean nothing.
    width = Readout(tasks.readouts.entry("encode")).width
    return min(MOST_STATES, MOST_STATE_NUMBERS // width)
