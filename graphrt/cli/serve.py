"""The command that serves models over HTTP."""

from __future__ import annotations

import ipaddress
import os

import click

from graphrt.cli.options import Opener, with_model
from graphrt.errors import InputError
from graphrt.formats.sentence import POOLING_MODES
from graphrt.serve.limits import Limits

_KEY_VARIABLES = ("GRAPHRT_API_KEY", "API_KEY")  # The second is TEI's.
_COUNT, _SECONDS = click.IntRange(1), click.IntRange(1, 10**6)


@click.command(context_settings={"show_default": True})
@with_model(many=True)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines connect.")
@click.option("--port", type=click.IntRange(0, 65535), default=8090, help="0 picks a free one.")
@click.option("--api-key", help="Require this Bearer key. Better, set GRAPHRT_API_KEY.")
@click.option(
    "--cors-allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages of this origin, or a proxy at it, use the server. May be repeated, or *.",
)
@click.option("--pooling", type=click.Choice(POOLING_MODES), help="[default: the model's]")
@click.option("--default-prompt", help="Put this before each text to embed. '' for no prompt.")
@click.option("--default-prompt-name", help="The same, by the name of a prompt of the model's.")
@click.option("--payload-limit", type=_COUNT, default=Limits.body_bytes, help="Bytes in a body.")
@click.option("--max-client-batch-size", type=_COUNT, default=Limits.inputs, help="In a request.")
@click.option(
    "--max-concurrent-requests", type=_COUNT, default=Limits.requests, help="In progress."
)
@click.option(
    "--client-timeout",
    type=_SECONDS,
    default=Limits.client_seconds,
    help="Seconds for which a client may stall.",
)
@click.option(
    "--shutdown-timeout",
    type=_SECONDS,
    default=Limits.shutdown_seconds,
    help="Seconds that requests get to finish, after a signal.",
)
def serve(
    open_models: list[Opener],
    host: str,
    port: int,
    api_key: str | None,
    cors_allow_origin: tuple[str, ...],
    pooling: str | None,
    default_prompt: str | None,
    default_prompt_name: str | None,
    payload_limit: int,
    max_client_batch_size: int,
    max_concurrent_requests: int,
    client_timeout: int,
    shutdown_timeout: int,
) -> None:
    """Serve models with the routes of TEI, OpenAI and Cohere. /docs lists them."""
    key = next((x for x in (api_key, *map(os.getenv, _KEY_VARIABLES)) if x is not None), None)
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() != ""):
        raise click.UsageError(
            "the API key, from --api-key, GRAPHRT_API_KEY or API_KEY, is empty or not plain ASCII"
        )
    if default_prompt is not None and default_prompt_name is not None:
        raise click.UsageError("give --default-prompt or --default-prompt-name, not both")
    if default_prompt_name == "":
        default_prompt, default_prompt_name = "", None
    try:
        from graphrt.serve import app, running
        from graphrt.serve.origins import Origins, parse_origin
        from graphrt.serve.prompts import EmbeddingDefaults
    except ImportError as error:
        raise InputError(f"serving needs {error.name}; install graphrt's `serve` extra") from None
    allowed = tuple(parse_origin(x) for given in cors_allow_origin for x in given.split(","))
    defaults = EmbeddingDefaults(pooling, default_prompt, default_prompt_name)
    limits = Limits(
        payload_limit,
        max_client_batch_size,
        max_concurrent_requests,
        client_timeout,
        shutdown_timeout,
    )
    with running.bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        origins = Origins(allowed, host, ipaddress.ip_address(address).is_loopback)
        models = [each() for each in open_models]
        application = app.create_app(models, key, limits, origins, defaults)
        if key is None and not origins.loopback:
            click.echo(
                "graphrt: there is no API key, so anyone who can connect is served", err=True
            )
        listener.listen(2048)
        shown = f"[{address}]" if ":" in address else address
        click.echo(f"graphrt: serving on http://{shown}:{port}", err=True)
        running.run(application, listener, limits)
