"""Graphs as msgpack. Only ops as built are saved, so the compiler's own forms stay free to change.

Loading builds each node again through its op's type rule, so a file is trusted no further than
a builder is.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from graphrt.errors import GraphError, sketch
from graphrt.files import replacing
from graphrt.graph.graph import Graph
from graphrt.graph.op import DTYPES, REGISTRY, Op, is_foreign
from graphrt.graph.origin import brief
from graphrt.graph.sizes import Size, from_terms
from graphrt.graph.sources import Input, Stored
from graphrt.graph.tensor import Tensor, ancestry

FORMAT, VERSION = "graphrt graph", 1
_LARGEST_SIZE = 2**40


def save(graph: Graph, path: str | os.PathLike[str], **remarks: Any) -> None:
    """`remarks` are further keys, for other readers; loading passes over them."""
    facts, packer = document(graph) | remarks, msgpack.Packer(default=encode)
    nodes = facts.pop("nodes")
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(packer.pack_map_header(len(facts) + 1))
        for key, value in facts.items():
            file.write(packer.pack(key) + packer.pack(value))
        file.write(packer.pack("nodes") + packer.pack_array_header(len(nodes)))
        for record in nodes:  # One at a time, so that only one tensor is ever copied.
            file.write(packer.pack(record))


def document(graph: Graph, apart: Mapping[Tensor, int] = {}) -> dict[str, Any]:
    """The tensors in `apart` are kept elsewhere, and appear here as their numbers there."""
    nodes = ancestry([*graph.inputs.values(), *graph.outputs.values()], stop=apart)
    numbers = {node: number for number, node in enumerate(nodes)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "outputs": {name: numbers[tensor] for name, tensor in graph.outputs.items()},
        "entries": graph.entries,
        "nodes": [
            ({"tensor": apart[node]} if node in apart else _record(node, numbers))
            | {"names": node.names, "origin": brief(node.origin)}
            for node in nodes
        ],
    }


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
    }


def load(path: str | os.PathLike[str]) -> Graph:
    if Path(path).suffix.lower() in (".json", ".dot"):
        raise GraphError(f"{path} is for reading, and has no weights; save the graph as .msgpack")
    try:
        return rebuild(unpack(Path(path).read_bytes()))
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except GraphError as error:
        raise GraphError(f"cannot load {path}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise GraphError(f"{path} is cut, damaged or not a saved graph ({error!r:.80})") from None


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_decode, use_list=False)


def rebuild(document: dict[str, Any], apart: Sequence[Tensor] = ()) -> Graph:
    if document["format"] != FORMAT:
        raise GraphError("it is not a saved graph")
    if document["version"] != VERSION:
        raise GraphError(f"it has format version {document['version']}; upgrade graphrt")
    graph = Graph()
    nodes: list[Tensor] = []
    for record in document["nodes"]:
        if "tensor" in record:
            nodes.append(_numbered(apart, record["tensor"]))
        else:
            op, operands = _op(record), [_numbered(nodes, number) for number in record["inputs"]]
            nodes.append(graph.declare(op) if isinstance(op, Input) else Tensor(op, operands))
        nodes[-1].origin = brief(record["origin"])
        for name in record["names"]:
            nodes[-1].named(name)
    for name, number in document["outputs"].items():
        graph.output(name, _numbered(nodes, number))
    for name, outputs in document["entries"].items():
        graph.entry(name, outputs)
    return graph


def _numbered(tensors: Sequence[Tensor], number: int) -> Tensor:
    return tensors[range(len(tensors)).index(number)]


def _op(record: dict[str, Any]) -> Op:
    kind = REGISTRY.get(record["op"])
    if kind is None or kind.version is None or kind.version != record["version"]:
        raise GraphError(
            f"op {record['op']!r:.80} version {record['version']!r:.20} is unknown; "
            "run the code that defines it (--builder), or upgrade graphrt"
        )
    op = kind(**record["attributes"])
    # Type rules expect what the ops' own functions pass them, and kernels trust type rules.
    for field in () if is_foreign(kind) else dataclasses.fields(op):
        if not _SUITS[str(field.type)](value := getattr(op, field.name)):
            raise GraphError(f"the {field.name} of {op.name} cannot be {sketch(value)}")
    return op


def _is_whole(item: object) -> bool:
    return type(item) is int and abs(item) < _LARGEST_SIZE


def _is_dim(item: object) -> bool:
    return isinstance(item, Size) or _is_whole(item)


_SUITS: dict[str, Callable[[Any], bool]] = {  # By an attribute's annotation.
    "str": lambda item: isinstance(item, str),
    "int": _is_whole,
    "float": lambda item: isinstance(item, int | float),
    "float | Size": lambda item: isinstance(item, int | float | Size),
    "Dim": _is_dim,
    "Shape": lambda item: isinstance(item, tuple) and all(map(_is_dim, item)),
    "tuple[int, ...]": lambda item: isinstance(item, tuple) and all(map(_is_whole, item)),
    "Array": lambda item: isinstance(item, np.ndarray),
}


def encode(item: object) -> dict[str, Any]:
    if isinstance(item, Size):
        return {"$size": item.terms}
    if isinstance(item, np.ndarray):
        dtype = next(name for name, held in DTYPES.items() if held == item.dtype)
        return {"$array": (dtype, item.shape, item.tobytes())}
    raise GraphError(f"an op attribute of type {type(item).__name__} cannot be saved")


def _decode(item: dict[str, Any]) -> Any:
    match item:
        case {"$size": (*terms,)}:
            if not all(_is_whole(n) and all(map(str.isidentifier, names)) for names, n in terms):
                raise ValueError("a size is damaged")
            return from_terms(terms)
        case {"$array": (dtype, shape, data)}:
            return np.frombuffer(data, DTYPES[dtype]).reshape(shape).copy()
    return item
