"""Each task over a table's rows: which columns it reads, and which it adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from graphrt.tables.batch import Batch, Row
from graphrt.tables.writing import Results
from graphrt.tasks.answering import Answer
from graphrt.tasks.classification import Classification
from graphrt.tasks.filling import Filling
from graphrt.tasks.model import Model
from graphrt.tasks.tagging import Entity


class Job(NamedTuple):
    columns: tuple[str, ...]  # By default. Of two, the first may be given once for all rows.
    compute: Callable[..., Results]  # Takes a model, texts or pairs, and the task's options.
    example: Callable[[Model], Row]  # A row of results, for their names and types.


def items_of(batch: Batch, first: str | None = None) -> list[Any]:
    """Texts or pairs, as a model takes them. With `first`, each text is the second of a pair."""
    if first is not None:
        return [(first, *texts) for texts in batch.texts]
    return [texts if len(texts) > 1 else texts[0] for texts in batch.texts]


def _columns(kind: type, results: Sequence[Any]) -> Results:
    return {field.name: [getattr(each, field.name) for each in results] for field in fields(kind)}


def _embed(model: Model, items: list[Any], **options: Any) -> Results:
    return {"embedding": model.embed(items, **options)}


def _answer(model: Model, pairs: list[Any]) -> Results:
    return _columns(Answer, model.answer([x[0] for x in pairs], [x[1] for x in pairs]))


def _fill_mask(model: Model, items: list[Any], top_k: int = 5) -> Results:
    results = model.fill_mask(items, top_k)
    return {"masks": [[list(map(vars, mask)) for mask in masks] for masks in results]}


JOBS = {
    "embed": Job(("text",), _embed, lambda model: {"embedding": None}),
    "classify": Job(
        ("text",),
        lambda model, items: _columns(Classification, model.classify(items)),
        lambda model: vars(Classification("", 0.0, dict.fromkeys(model.labels, 0.0))),
    ),
    "rerank": Job(
        ("query", "text"),
        lambda model, pairs: {"score": model.score(pairs).tolist()},
        lambda model: {"score": 0.0},
    ),
    "tag": Job(
        ("text",),
        lambda model, texts: {"entities": [list(map(vars, found)) for found in model.tag(texts)]},
        lambda model: {"entities": [vars(Entity("", 0, 0, "", 0.0))]},
    ),
    "answer": Job(("question", "context"), _answer, lambda model: vars(Answer("", 0, 0, 0.0))),
    "fill_mask": Job(("text",), _fill_mask, lambda model: {"masks": [[vars(Filling("", 0.0, 0))]]}),
}
