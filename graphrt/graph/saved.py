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
from graphrt.graph.origin import brief
from graphrt.graph.sizes import Size, from_terms
from graphrt.graph.sources import Input, Stored
from graphrt.graph.tensor import Tensor

FORMAT, VERSION = "graphrt graph", 1


def save(graph: Graph, path: str | os.PathLike[str], **remarks: Any) -> None:
    """`remarks` are further keys, for other readers; loading passes over them."""
    numbers, packer = graph.numbers(), msgpack.Packer(default=encode)
    outputs = {name: numbers[tensor] for name, tensor in graph.outputs.items()}
    facts = {"format": FORMAT, "version": VERSION, "outputs": outputs, "entries": graph.entries}
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(packer.pack_map_header(len(facts | remarks) + 1))
        for key, value in (facts | remarks).items():
            file.write(packer.pack(key) + packer.pack(value))
        file.write(packer.pack("nodes") + packer.pack_array_header(len(numbers)))
        for node in numbers:  # One at a time, so that only one tensor is ever copied.
            file.write(packer.pack(_record(node, numbers)))


def _record(node: Tensor, numbers: dict[Tensor, int]) -> dict[str, Any]:
    if node.op.version is None:
        raise GraphError(f"{node.op.name} is private to the compiler; save the graph as built")
    return {
        "op": node.op.name,
        "version": node.op.version,
        "inputs": [numbers[operand] for operand in node.inputs],
        "attributes": {
            name: value
            for name, value in node.op.attributes.items()
            if not (isinstance(node.op, Stored) and name == "identity")
        },
        "names": node.names,
        "origin": brief(node.origin),
    }


def load(path: str | os.PathLike[str]) -> Graph:
    if Path(path).suffix.lower() in (".json", ".dot"):
        raise GraphError(f"{path} is for reading, and has no weights; save the graph as .msgpack")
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
                "run the code that defines it (--builder), or upgrade graphrt"
            )
        op = kind(**record["attributes"])
        operands = [nodes[number] for number in record["inputs"]]
        nodes.append(graph.declare(op) if isinstance(op, Input) else Tensor(op, operands))
        nodes[-1].origin = brief(record["origin"])
        for name in record["names"]:
            nodes[-1].named(name)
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
