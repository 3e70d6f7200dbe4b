"""Graphs as msgpack. Only ops as built are saved, so the compiler's own forms stay free to change.

Loading builds each node again through its op's type rule, so a file is trusted no further than
a builder is.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from graphrt.errors import GraphError
from graphrt.files import replacing
from graphrt.graph.graph import Graph
from graphrt.graph.op import DTYPES, REGISTRY
from graphrt.graph.sizes import Size, from_terms
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor

FORMAT, VERSION = "graphrt graph", 1


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "nodes": [_record(node, numbers) for node in numbers],
        "outputs": {name: numbers[tensor] for name, tensor in graph.outputs.items()},
        "entries": graph.entries,
    }
    with replacing(path) as draft:
        draft.write_bytes(msgpack.packb(document, default=encode))


def _record(node: Tensor, numbers: dict[Tensor, int]) -> dict[str, Any]:
    if node.op.version is None:
        raise GraphError(f"{node.op.name} is private to the compiler; save the graph as built")
    return {
        "op": node.op.name,
        "version": node.op.version,
        "inputs": [numbers[operand] for operand in node.inputs],
        "attributes": {k: v for k, v in node.op.attributes.items() if k != "identity"},
    }


def load(path: str | os.PathLike[str]) -> Graph:
    try:
        return _rebuild(
            msgpack.unpackb(Path(path).read_bytes(), object_hook=decode, use_list=False)
        )
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except GraphError as error:
        raise GraphError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise GraphError(f"{path} is cut, damaged or not a saved graph ({error!r:.80})") from None


def _rebuild(document: dict[str, Any]) -> Graph:
    if document["format"] != FORMAT:
        raise GraphError("it is not a saved graph")
    if document["version"] != VERSION:
        raise GraphError(f"it has format version {document['version']}; upgrade graphrt")
    graph = Graph()
    nodes: list[Tensor] = []
    for record in document["nodes"]:
        kind = REGISTRY.get(record["op"])
        if kind is None or kind.version is None or kind.version != record["version"]:
            raise GraphError(
                f"op {record['op']!r} version {record['version']} is unknown; "
                "import the code that defines it, or upgrade graphrt"
            )
        op = kind(**record["attributes"])
        operands = [nodes[number] for number in record["inputs"]]
        nodes.append(graph.declare(op) if isinstance(op, Input) else Tensor(op, operands))
    for name, number in document["outputs"].items():
        graph.output(name, nodes[number])
    for name, outputs in document["entries"].items():
        graph.entry(name, outputs)
    return graph


def encode(item: object) -> dict[str, Any]:
    if isinstance(item, Size):
        return {"$size": item.terms}
    if isinstance(item, np.ndarray):
        dtype = next(name for name, held in DTYPES.items() if held == item.dtype)
        return {"$array": (dtype, item.shape, item.tobytes())}
    raise GraphError(f"an op attribute of type {type(item).__name__} cannot be saved")


def decode(item: dict[str, Any]) -> Any:
    match item:
        case {"$size": (*terms,)}:
            return from_terms(terms)
        case {"$array": (dtype, shape, data)}:
            return np.frombuffer(data, DTYPES[dtype]).reshape(shape).copy()
    return item
