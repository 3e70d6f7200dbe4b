"""The commands that describe a model."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import click

from graphrt.cli.options import check_suffix, json_option, output_option, with_model, writing
from graphrt.graph.sources import Stored
from graphrt.tasks.model import Model


@click.command()
@with_model()
@json_option
def info(open_model: Callable[[], Model], as_json: bool) -> None:
    """Describe a model, and how it would run here."""
    model = open_model()
    stored = [node.op for node in model.graph.nodes() if isinstance(node.op, Stored)]
    facts = {
        "model": model.checkpoint.name,
        "folder": str(model.checkpoint.folder),
        "architecture": model.checkpoint.config["model_type"],
        "parameters": sum(op.array.size for op in stored),
        "weight_types": sorted({op.dtype for op in stored}),
        "width": model.graph.outputs["hidden"].shape[-1],
        "max_length": model.max_length,
        "entries": list(model.graph.entries),
        "labels": model.labels,
        "pooling": list(model.checkpoint.sentence.pooling),
        "precision": model.precision,
        "target": model.target.name,
        "threads": model.threads,
    }
    if as_json:
        click.echo(json.dumps(facts))
        return
    for name, fact in facts.items():
        click.echo(f"{name:14}{', '.join(fact) or '-' if isinstance(fact, list) else fact}")


@click.command()
@with_model()
@output_option
@click.option("--entry", help="Only what this entry point runs: encode, embed or classify.")
def graph(open_model: Callable[[], Model], output: Path | None, entry: str | None) -> None:
    """Print the graph that a model's builder made, one node to a line."""
    check_suffix(output)
    built = open_model().graph
    text = str(built.select(entry) if entry else built)
    with writing(output) as file:
        print(text, file=file)
