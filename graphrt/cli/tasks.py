"""The commands that run a model on texts."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from graphrt.cli.options import (
    check_suffix,
    json_option,
    output_option,
    wants_json,
    with_model,
    with_texts,
    writing,
)
from graphrt.files import replacing
from graphrt.formats.sentence import POOLING_MODES
from graphrt.tasks.model import Model


@click.command()
@with_model("sentence-transformers/all-MiniLM-L6-v2")
@with_texts()
@output_option
@json_option
@click.option("--pooling", type=click.Choice(POOLING_MODES), help="[default: the model's]")
@click.option("--normalize/--no-normalize", default=None, help="[default: the model's]")
@click.option("--prefix", "prompt", help="Put this before each text.")
@click.option("--prompt-name", help="Put the model's prompt of this name before each text.")
@click.option("--dimensions", type=int, help="Keep this many, before normalising.")
def embed(
    open_model: Callable[[], Model],
    texts: list[str],
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn each text into a vector.

    Writes a line of numbers for each text or, with -o FILE.npy, one array.
    """
    check_suffix(output, ".npy", ".jsonl")
    as_json = wants_json(as_json, output)
    as_array = output is not None and output.suffix.lower() == ".npy"
    if as_array and as_json:
        raise click.UsageError("--json cannot be written to a .npy file")
    vectors = open_model().embed(texts, **options)
    if output and as_array:
        with replacing(output) as draft, draft.open("wb") as array_file:
            np.save(array_file, vectors)
        return
    numbers = (", " if as_json else " ").join(["%.9g"] * vectors.shape[1])  # Nine digits are exact.
    with writing(output) as file:
        for text, vector in zip(texts, vectors, strict=True):
            line = numbers % tuple(vector.tolist())
            if as_json:
                line = f'{{"text": {json.dumps(text)}, "embedding": [{line}]}}'
            print(line, file=file)


@click.command()
@with_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
@with_texts()
@output_option
@json_option
def classify(
    open_model: Callable[[], Model], texts: list[str], output: Path | None, as_json: bool
) -> None:
    """Give each text's most likely label, and its score."""
    check_suffix(output, ".jsonl")
    results = open_model().classify(texts)
    with writing(output) as file:
        for text, result in zip(texts, results, strict=True):
            if wants_json(as_json, output):
                print(json.dumps({"text": text} | dataclasses.asdict(result)), file=file)
            else:
                print(f"{result.label} {result.score:.4f}", file=file)
