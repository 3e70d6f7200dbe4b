"""One short builder per architecture. Importing a builder registers it."""

from graphrt.models import (
    albert,
    bert,
    deberta,
    distilbert,
    electra,
    modernbert,
    mpnet,
    nomic,
    roberta,
)  # fmt: skip

__all__ = [
    "albert", "bert", "deberta", "distilbert", "electra", "modernbert", "mpnet", "nomic", "roberta",
]  # fmt: skip
