"""The commands that run a model on texts."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import Any

import click

from graphrt.cli import bulk
from graphrt.cli.bulk import Done, Work
from graphrt.cli.options import (
    Command,
    json_option,
    output_option,
    with_embedding_options,
    with_model,
)
from graphrt.cli.texts import Texts, with_texts
from graphrt.drawing.boxes import printable
from graphrt.tables.batch import Batch, Row
from graphrt.tables.writing import as_json

_EPILOG = """With --json, or -o FILE.jsonl, .csv, .tsv or .parquet, each row is written with its
other columns and its results."""
_ray_option = click.option(
    "--ray", "on_ray", is_flag=True, help="Run on Ray, from Parquet to a new folder of Parquet."
)


def task(default_model: str | None = None) -> Callable[[Command], click.Command]:
    def decorate(command: Command) -> click.Command:
        command = output_option(json_option(_ray_option(command)))
        return click.command(epilog=_EPILOG)(with_model(default_model)(with_texts()(command)))

    return decorate


@task("sentence-transformers/all-MiniLM-L6-v2")
@with_embedding_options
def embed(texts: Texts, embedding: dict[str, Any], **rest: Any) -> None:
    """Turn each text into a vector.

    Writes a line of numbers for each text or, with -o FILE.npy, one array.
    """

    def show(row: Row) -> str:
        return as_json(row["embedding"])[1:-1].replace(",", " ")

    bulk.run(Work("embed", show, embedding, pairs=True), texts, **rest)


@task("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
def classify(texts: Texts, **rest: Any) -> None:
    """Give each text's most likely label, and its score."""
    work = Work("classify", lambda row: f"{printable(row['label'])} {row['score']:.4f}", pairs=True)
    bulk.run(work, texts, **rest)


@task("cross-encoder/ms-marco-MiniLM-L6-v2")
@click.option("-q", "--query", help="Rank the texts for this query, best first.")
@click.option("--top-k", type=click.IntRange(1), help="Keep only the best so many.")
def rerank(texts: Texts, query: str | None, top_k: int | None, **rest: Any) -> None:
    """Score documents for a query with a cross-encoder.

    Without -q, it scores each row's query and text columns. Then, and with --ray, the rows keep
    their order. `index` counts the input's rows from 0, blank ones too.
    """
    if top_k and (query is None or rest["on_ray"]):
        raise click.UsageError("--top-k needs a query, from -q, and does not go with --ray")

    def numbered(done: Done) -> Done:
        return ((batch, {"index": batch.indices, **results}) for batch, results in done)

    def best_first(done: Done) -> Done:
        singles = ((b.only(n), score) for b, r in done for n, score in enumerate(r["score"]))
        best = heapq.nlargest(top_k or 2**62, singles, key=lambda single: single[1])
        for _, alike in itertools.groupby(best, key=lambda single: single[0].schema):
            rows, scores = zip(*alike, strict=True)
            yield (batch := Batch.joined(rows)), {"index": batch.indices, "score": list(scores)}
        if not best:
            yield Batch(""), {"index": [], "score": []}

    def show(row: Row) -> str:
        return f"{row['score']:.4f}\t{row['index']}\t{printable(row['texts'][-1])}"

    texts.sorted = query is not None
    arrange = numbered if query is None else best_first
    bulk.run(Work("rerank", show, first=query, arrange=arrange, adds={"index": 0}), texts, **rest)


@task("dslim/bert-base-NER")
def tag(texts: Texts, **rest: Any) -> None:
    """Find the entities in each text, of any length."""

    def show(row: Row) -> str:
        shown = (f"{printable(x['text'])} ({x['label']} {x['score']:.2f})" for x in row["entities"])
        return "\t".join(shown)

    bulk.run(Work("tag", show), texts, **rest)


@task("distilbert/distilbert-base-cased-distilled-squad")
@click.option("-q", "--question", help="Ask this of every text.")
def answer(texts: Texts, question: str | None, **rest: Any) -> None:
    """Find the answer to a question in a context of any length.

    Without -q, it reads each row's question and context columns. To make a whole file the context,
    give --input-format document.
    """
    work = Work(
        "answer",
        lambda row: f"{printable(row['text'])}\t{row['score']:.4f}",
        first=question,
        doubts=lambda model, row: not all(map(str.strip, row)),
    )
    bulk.run(work, texts, **rest)


@task("google-bert/bert-base-uncased")
@click.option(
    "--top-k", type=click.IntRange(1), default=5, show_default=True, help="For each mask."
)
def fill_mask(texts: Texts, top_k: int, **rest: Any) -> None:
    """Give the likeliest tokens for each mask, such as [MASK], in each text."""

    def show(row: Row) -> str:
        return "\t".join(
            ", ".join(f"{printable(x['token'].strip())} {x['score']:.4f}" for x in mask)
            for mask in row["masks"]
        )

    work = Work("fill_mask", show, {"top_k": top_k}, pairs=True)
    work.doubts = lambda model, row: not model.mask_token or model.mask_token not in "".join(row)
    bulk.run(work, texts, **rest)


COMMANDS = (embed, classify, rerank, tag, answer, fill_mask)
