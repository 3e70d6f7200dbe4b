"""A graph as text, one node to a line, and as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from graphrt.drawing.boxes import printable
from graphrt.graph.graph import Graph
from graphrt.graph.origin import brief
from graphrt.graph.sizes import Size, spell
from graphrt.graph.sources import Source, Stored
from graphrt.graph.tensor import Tensor, ancestry

Numbers = Mapping[Tensor, int]


def describe(graph: Graph, origins: bool = False) -> str:
    numbers = graph.numbers()
    lines = [line(node, numbers, origins) for node in numbers]
    for name, tensor in graph.outputs.items():
        verb = "update" if name in graph.states else "output"
        lines.append(f"{verb} {name!r} = %{numbers[tensor]}")
    lines += [f"entry {name!r} gives {list(outputs)}" for name, outputs in graph.entries.items()]
    return "\n".join(lines)


def line(node: Tensor, numbers: Numbers, origins: bool) -> str:
    if isinstance(node.op, Source):
        arguments = [repr(node.op.label)]
    else:
        arguments = [f"%{numbers[operand]}" for operand in node.inputs] + attributes(node)
    remarks = [*map(repr, node.names), *([brief(node.origin)] if origins and node.inputs else [])]
    text = f"%{numbers[node]} = {node.op.name}({', '.join(arguments)}) : {node.type}"
    return printable(f"{text}  # {', '.join(remarks)}" if remarks else text)


def attributes(node: Tensor) -> list[str]:
    return [
        f"{name}={spell(value) if isinstance(value, tuple) else value}"
        for name, value in ({} if isinstance(node.op, Source) else node.op.attributes).items()
    ]


def stored_in(node: Tensor) -> list[str]:
    """The names of the stored tensors that a node is made from."""
    return [x.op.label for x in ancestry([node]) if isinstance(x.op, Stored)]


def as_data(graph: Graph) -> dict[str, Any]:
    """Fit for JSON, and so without the stored tensors' numbers."""
    numbers = graph.numbers()
    return {
        "nodes": [
            {
                "op": node.op.name,
                "inputs": [numbers[operand] for operand in node.inputs],
                "attributes": {
                    name: _plain(value)
                    for name, value in node.op.attributes.items()
                    if not (isinstance(node.op, Stored) and name in ("array", "identity"))
                },
                "dtype": node.dtype,
                "shape": _plain(node.shape),
                "names": node.names,
                "origin": brief(node.origin),
            }
            for node in numbers
        ],
        "outputs": {name: numbers[tensor] for name, tensor in graph.outputs.items()},
        "entries": graph.entries,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    unwritable = isinstance(value, float) and not math.isfinite(value)
    return str(value) if unwritable or isinstance(value, Size) else value
