"""The commands that write a model in another form."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from graphrt import shipping
from graphrt.cli.options import OUTPUT_FILE, Opener, json_option, with_embedding_options, with_model
from graphrt.exporting import DEFAULT_NAME
from graphrt.progress import progress
from graphrt.shipping.types import TYPES
from graphrt.simd.targets import TARGETS


@click.command()
@with_model(unused=("precision", "lock"))
@click.option("-o", "--output", required=True, type=OUTPUT_FILE, help="The .grt file to write.")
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


@click.command()
@with_model(unused=("lock",))
@click.option(
    "-o", "--output", "folder", required=True, type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write into.",
)  # fmt: skip
@click.option(
    "--task", type=click.Choice(["embed", "classify", "rerank"]),
    help="[default: classify if the model can, else embed]",
)  # fmt: skip
@click.option(
    "--target", type=click.Choice([target.name for target in TARGETS]),
    help="The instruction set.  [default: this CPU's best]",
)  # fmt: skip
@click.option("--name", default=DEFAULT_NAME, show_default=True, help="Of the files and functions.")
@with_embedding_options
@json_option
def export(
    open_model: Opener, folder: Path, task: str | None, target: str | None, name: str,
    embedding: dict[str, Any], as_json: bool,
) -> None:  # fmt: skip
    """Write a model as a C library that needs no Python.

    The folder gets a shared library, a static one, a header, the weights and a small executable.
    """
    from graphrt.exporting.bundle import Exporter

    done = Exporter(target, name).export(open_model(), folder, task, embedding)
    if as_json:
        click.echo(json.dumps(vars(done), default=str))
        return
    takes = "text or token ids" if done.takes_text else "token ids only"
    click.echo(f"{folder}: {done.task}, in {done.precision} for {done.target}; takes {takes}")
    for file in done.files:
        click.echo(f"  {file.name:<28}{file.stat().st_size:15,} bytes")
