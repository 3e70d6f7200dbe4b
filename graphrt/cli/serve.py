"""The command that serves models over HTTP."""

from __future__ import annotations

import ipaddress
import os

import click

from graphrt.cli.options import Opener, with_model
from graphrt.errors import InputError
from graphrt.serve.limits import Limits

_KEY_VARIABLES = ("GRAPHRT_API_KEY", "API_KEY")  # The second is TEI's.
_COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@with_model(many=True)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines connect.")
@click.option("--port", type=click.IntRange(0, 65535), default=8090, help="0 picks a free one.")
@click.option("--api-key", help="Require this Bearer key. Better, set GRAPHRT_API_KEY.")
@click.option("--payload-limit", type=_COUNT, default=Limits.body_bytes, help="Bytes in a body.")
@click.option("--max-client-batch-size", type=_COUNT, default=Limits.inputs, help="In a request.")
@click.option(
    "--max-concurrent-requests", type=_COUNT, default=Limits.requests, help="In progress."
)
def serve(
    open_models: list[Opener],
    host: str,
    port: int,
    api_key: str | None,
    payload_limit: int,
    max_client_batch_size: int,
    max_concurrent_requests: int,
) -> None:
    """Serve models with the routes of TEI, OpenAI and Cohere. /docs lists them."""
    key = next((x for x in (api_key, *map(os.getenv, _KEY_VARIABLES)) if x is not None), None)
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() != ""):
        raise click.UsageError(
            "the API key, from --api-key, GRAPHRT_API_KEY or API_KEY, is empty or not plain ASCII"
        )
    try:
        from graphrt.serve import app
    except ImportError as error:
        raise InputError(f"serving needs {error.name}; install graphrt's `serve` extra") from None
    with app.bind(host, port) as listener:
        limits = Limits(payload_limit, max_client_batch_size, max_concurrent_requests)
        application = app.create_app([each() for each in open_models], key, limits)
        address, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(address).is_loopback:
            click.echo(
                "graphrt: there is no API key, so anyone who can connect is served", err=True
            )
        listener.listen(2048)
        shown = f"[{address}]" if ":" in address else address
        click.echo(f"graphrt: serving on http://{shown}:{port}", err=True)
        app.run(application, listener)
