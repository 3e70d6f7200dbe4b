"""One short builder per architecture. Importing a builder registers it."""

from graphrt.models import (
    albert,
    bert,
    deberta,
    deepseek,
    distilbert,
    electra,
    llama,
    modernbert,
    mpnet,
    nomic,
    roberta,
    t5,
)

__all__ = [
    "albert", "bert", "deberta", "deepseek", "distilbert", "electra", "llama", "modernbert",
    "mpnet", "nomic", "roberta", "t5",
]  # fmt: skip
