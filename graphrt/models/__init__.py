"""One short builder per architecture. Importing a builder registers it."""

from graphrt.models import bert, distilbert, roberta

__all__ = ["bert", "distilbert", "roberta"]
