"""What the compiler made of a graph: dumps, pictures, profiles and comparisons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphrt.explain.inspection import Inspection
    from graphrt.graph.graph import Graph
    from graphrt.tasks.model import Model

FORMATS = {".txt": "text", ".dot": "dot", ".json": "json", ".msgpack": "msgpack", ".html": "html"}


def inspect(subject: Model | Graph, entry: str | None = None, **options: Any) -> Inspection:
    """Look inside a model's task, or inside a graph, which takes the options of `compile`."""
    from graphrt.explain.inspection import Inspection  # It imports the whole compiler.

    return Inspection(subject, entry, **options)
