"""The commands that train a model."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from graphrt import train
from graphrt.cli.options import Command, json_option
from graphrt.tables.reading import FORMATS, PLAIN

_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
_EPILOG = "To resume a run that was stopped, repeat its command."


def _training(data: str, length: str, rate: str) -> Callable[[Command], click.Command]:
    options: list[Callable[[Any], Any]] = [
        click.option("-f", "--file", required=True, type=_FILE, help=data),
        click.option(
            "-o", "--output", required=True, type=click.Path(path_type=Path), help="A new folder."
        ),
        click.option("--validation", type=_FILE, help="Held-out data, of the same form."),
        click.option("--epochs", type=float, help=f"[default: {length}]"),
        click.option("--steps", type=int, help="In place of --epochs."),
        click.option("--lr", type=float, help=f"The highest learning rate.  [default: {rate}]"),
        click.option("--batch-size", type=int, help="Examples in a step.  [default: 32]"),
        click.option("--warmup", type=float, help="As a share of the steps.  [default: 0.1]"),
        click.option("--weight-decay", type=float, help="[default: 0.01]"),
        click.option("--clip", type=float, help="The gradient's greatest length.  [default: 1]"),
        click.option("--dropout", type=float, help="[default: the config's, or 0.1]"),
        click.option("--seed", type=int, help="[default: 0]"),
        click.option("--precision", help="auto, f32 or int16.  [default: auto]"),
        click.option("--max-length", type=int, help="Where texts are cut, in tokens."),
        click.option(
            "--save-every", type=int, default=200, show_default=True, help="Steps between saves."
        ),
        click.option("--builder", metavar="FILE.py", help="Run this file, to define the model."),
        click.option("-t", "--threads", type=int, help="[default: the cores available]"),
        json_option,
    ]

    def decorate(command: Command) -> click.Command:
        for option in reversed(options):
            command = option(command)
        return click.command(epilog=_EPILOG)(command)

    return decorate


def _show(report: Any, as_json: bool) -> None:
    facts = {"folder": str(report.folder), "steps": report.steps, "parameters": report.parameters}
    lines = (
        f"{name:26}{x:.4f}" if isinstance(x, float) else f"{name:26}{x}"
        for name, x in (facts | report.scores).items()
    )
    click.echo(json.dumps(facts | report.scores) if as_json else "\n".join(lines))


@_training("A table of texts and labels.", "3", "5e-5")
@click.option("-m", "--model", required=True, help="An encoder's hub name or folder.")
@click.option("--revision", help="A branch, tag or commit on the hub.")
@click.option(
    "--column", "columns", multiple=True, default=["text"], help="Of texts; twice for pairs."
)
@click.option("--label", "--label-column", default="label", help="The column of labels.")
@click.option("--input-format", type=click.Choice([x for x in FORMATS if x not in PLAIN]))
def finetune(model: str, file: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Train a classifier of texts or pairs on an encoder."""
    _show(train.finetune(model, file, output, **options), as_json)


@_training("Plain text, or a tab-separated pair on each line.", "1,000 steps", "5e-4")
@click.option("--architecture", help="A builder's model_type.  [default: bert, or the --builder's]")
@click.option("--config", type=_FILE, help="A config.json. The options below override it.")
@click.option("--layers", type=int, help="[default: 4]")
@click.option("--width", "--hidden", type=int, help="[default: 256]")
@click.option("--heads", type=int, help="[default: one for each 64 of the width]")
@click.option("--inner", type=int, help="The feed-forward width.  [default: 4 times the width]")
@click.option("--vocab-size", "vocabulary_size", type=int, help="At most.  [default: 8192]")
@click.option("--vocab", "vocabulary", type=_FILE, help="A vocab.txt, in place of learning one.")
@click.option(
    "--lowercase/--no-lowercase", default=None, help="[default: yes, or as --vocab shows]"
)
@click.option("--pairs/--no-pairs", default=None, help="[default: if the lines have tabs]")
def pretrain(file: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Train a new encoder to fill masks and to tell which passages follow each other."""
    _show(train.pretrain(file, output, **options), as_json)


COMMANDS = (pretrain, finetune)
