"""The commands that run a model on texts."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import click

from graphrt.cli import bulk
from graphrt.cli.bulk import Done, Job
from graphrt.cli.options import Command, json_option, output_option, with_model
from graphrt.cli.texts import Texts, items_of, with_texts
from graphrt.drawing.boxes import printable
from graphrt.formats.sentence import POOLING_MODES
from graphrt.tables.batch import Batch, Row
from graphrt.tables.writing import Results, as_json
from graphrt.tasks.answering import Answer
from graphrt.tasks.classification import Classification
from graphrt.tasks.filling import Filling
from graphrt.tasks.model import Model
from graphrt.tasks.tagging import Entity

_EPILOG = """With --json, or -o FILE.jsonl, .csv, .tsv or .parquet, each row is written with its
other columns and its results."""


def task(default_model: str | None = None) -> Callable[[Command], click.Command]:
    def decorate(command: Command) -> click.Command:
        command = with_model(default_model)(with_texts()(output_option(json_option(command))))
        return click.command(epilog=_EPILOG)(command)

    return decorate


def _columns(kind: type, results: Sequence[Any]) -> Results:
    return {field.name: [getattr(each, field.name) for each in results] for field in fields(kind)}


@task("sentence-transformers/all-MiniLM-L6-v2")
@click.option("--pooling", type=click.Choice(POOLING_MODES), help="[default: the model's]")
@click.option("--normalize/--no-normalize", default=None, help="[default: the model's]")
@click.option("--prefix", "prompt", help="Put this before each text.")
@click.option("--prompt-name", help="Put the model's prompt of this name before each text.")
@click.option("--dimensions", type=int, help="Keep this many, before normalising.")
def embed(texts: Texts, **rest: Any) -> None:
    """Turn each text into a vector.

    Writes a line of numbers for each text or, with -o FILE.npy, one array.
    """
    names = ("pooling", "normalize", "prompt", "prompt_name", "dimensions")
    options = {name: rest.pop(name) for name in names}
    texts.choose("text", counts=(1, 2))
    job = Job(
        lambda model, batch: {"embedding": model.embed(items_of(batch), **options)},
        lambda model: {"embedding": None},
        lambda row: as_json(row["embedding"])[1:-1].replace(",", " "),
        vectors=True,
    )
    bulk.run(job, texts=texts, **rest)


@task("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
def classify(texts: Texts, **rest: Any) -> None:
    """Give each text's most likely label, and its score."""
    texts.choose("text", counts=(1, 2))
    job = Job(
        lambda model, batch: _columns(Classification, model.classify(items_of(batch))),
        lambda model: vars(Classification("", 0.0, dict.fromkeys(model.labels, 0.0))),
        lambda row: f"{printable(row['label'])} {row['score']:.4f}",
    )
    bulk.run(job, texts=texts, **rest)


@task("cross-encoder/ms-marco-MiniLM-L6-v2")
@click.option("-q", "--query", help="Rank the texts for this query, best first.")
@click.option("--top-k", type=click.IntRange(1), help="Keep only the best so many.")
def rerank(texts: Texts, query: str | None, top_k: int | None, **rest: Any) -> None:
    """Score documents for a query with a cross-encoder.

    Without -q, it scores each row's query and text columns, and keeps the rows in order.
    """
    if top_k and query is None:
        raise click.UsageError("--top-k needs a query, from -q")
    texts.choose(*["query"] * (query is None), "text", hint="-q")
    count = 0

    def compute(model: Model, batch: Batch) -> Results:
        nonlocal count
        first, count = count, count + len(batch.rows)
        scores = model.score(items_of(batch, query)).tolist()
        return {"index": range(first, count), "score": scores}

    def best_first(done: Done) -> Done:
        rows = ((batch, results, n) for batch, results in done for n in range(len(batch.rows)))
        singles = ((b.only(n), {name: [r[name][n]] for name in r}) for b, r, n in rows)
        best = heapq.nlargest(top_k or 2**62, singles, key=lambda single: single[1]["score"][0])
        names = ("index", "score")
        yield Batch.joined([b for b, _ in best]), {n: [r[n][0] for _, r in best] for n in names}

    job = Job(
        compute,
        lambda model: {"index": 0, "score": 0.0},
        lambda row: f"{row['score']:.4f}\t{row['index']}\t{printable(row['texts'][-1])}",
        iter if query is None else best_first,
    )
    bulk.run(job, texts=texts, **rest)


@task("dslim/bert-base-NER")
def tag(texts: Texts, **rest: Any) -> None:
    """Find the entities in each text, of any length."""

    def compute(model: Model, batch: Batch) -> Results:
        return {"entities": [list(map(vars, found)) for found in model.tag(items_of(batch))]}

    def show(row: Row) -> str:
        shown = (f"{printable(x['text'])} ({x['label']} {x['score']:.2f})" for x in row["entities"])
        return "\t".join(shown)

    texts.choose("text")
    example = {"entities": [vars(Entity("", 0, 0, "", 0.0))]}
    bulk.run(Job(compute, lambda model: example, show), texts=texts, **rest)


@task("distilbert/distilbert-base-cased-distilled-squad")
@click.option("-q", "--question", help="Ask this of every text.")
def answer(texts: Texts, question: str | None, **rest: Any) -> None:
    """Find the answer to a question in a context of any length.

    Without -q, it reads each row's question and context columns. To make a whole file the context,
    give --input-format document.
    """

    def compute(model: Model, batch: Batch) -> Results:
        pairs = items_of(batch, question)
        return _columns(Answer, model.answer([x[0] for x in pairs], [x[1] for x in pairs]))

    texts.choose(*["question"] * (question is None), "context", hint="-q")
    job = Job(
        compute,
        lambda model: vars(Answer("", 0, 0, 0.0)),
        lambda row: f"{printable(row['text'])}\t{row['score']:.4f}",
        doubts=lambda model, row: not all(map(str.strip, row)),
    )
    bulk.run(job, texts=texts, **rest)


@task("google-bert/bert-base-uncased")
@click.option(
    "--top-k", type=click.IntRange(1), default=5, show_default=True, help="For each mask."
)
def fill_mask(texts: Texts, top_k: int, **rest: Any) -> None:
    """Give the likeliest tokens for each mask, such as [MASK], in each text."""

    def compute(model: Model, batch: Batch) -> Results:
        results = model.fill_mask(items_of(batch), top_k)
        return {"masks": [[list(map(vars, mask)) for mask in masks] for masks in results]}

    def show(row: Row) -> str:
        return "\t".join(
            ", ".join(f"{printable(x['token'].strip())} {x['score']:.4f}" for x in mask)
            for mask in row["masks"]
        )

    texts.choose("text", counts=(1, 2))
    example = {"masks": [[vars(Filling("", 0.0, 0))]]}
    job = Job(compute, lambda model: example, show)
    job.doubts = lambda model, row: model.mask_token is None or model.mask_token not in "".join(row)
    bulk.run(job, texts=texts, **rest)


COMMANDS = (embed, classify, rerank, tag, answer, fill_mask)
