"""The commands that write a model in another form."""

from __future__ import annotations

import json
from pathlib import Path

import click

from graphrt import shipping
from graphrt.cli.options import Opener, json_option, with_model
from graphrt.progress import progress
from graphrt.shipping.types import TYPES


@click.command()
@with_model()
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path),
    help="The .grt file to write.",
)  # fmt: skip
@click.option(
    "--type", "kind", type=click.Choice(TYPES, case_sensitive=False), default="f16",
    show_default=True, help="Of the weights.",
)  # fmt: skip
@json_option
def convert(open_model: Opener, output: Path, kind: str, as_json: bool) -> None:
    """Write a model as one .grt file, and report its size and error."""
    if output.suffix.lower() != ".grt":
        raise click.UsageError(f"the output's name must end in .grt, and {output} does not")
    with progress("weights") as report:
        done = shipping.convert(open_model(), output, kind, report)
    if as_json:
        click.echo(json.dumps({"path": str(output), "type": kind} | vars(done)))
        return
    size, before = (f"{count / 2**20:,.2f} MiB" for count in (done.bytes, done.source_bytes))
    click.echo(
        f"{output}: {kind}, {size}, from {before}\n"
        f"error against the source, as 1 - cosine on {done.texts} texts: "
        f"mean {done.mean_error:.1e}, worst {done.worst_error:.1e}"
    )
    if done.score_change is not None:
        click.echo(f"largest change in a score: {done.score_change:.1e}")
