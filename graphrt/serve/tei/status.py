"""TEI's routes that describe the server."""

from __future__ import annotations

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from graphrt import __version__
from graphrt.errors import ModelError
from graphrt.runtime.chunks import CHUNK_ROWS
from graphrt.serve.fields import routes
from graphrt.serve.replies import reply
from graphrt.serve.service import Service, public_name, purpose

router = routes("text-embeddings-inference")


@router.get("/info")
async def info(request: Request, model: str | None = None) -> Response:
    """The model and the limits."""
    service = Service.of(request)
    chosen, limits = service.choose(model), service.limits
    labels = {
        "id2label": {str(number): label for number, label in enumerate(chosen.labels)},
        "label2id": {label: number for number, label in enumerate(chosen.labels)},
    }
    pooling = service.defaults.pooling or "+".join(chosen.blueprint.usage.pooling)
    pooling = pooling.replace("lasttoken", "last_token")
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
            "version": __version__,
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
