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
from graphrt.graph.sizes import MOST_AXES, Size, from_terms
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
        "attributes": {name: getattr(node.op, name) for name in _saved_fields(type(node.op))},
    }


def _saved_fields(kind: type[Op]) -> dict[str, str]:
    """With their annotations. A file must not choose the `identity` that a tensor is known by."""
    own = {"identity"} if issubclass(kind, Stored) else set()
    return {x.name: str(x.type) for x in dataclasses.fields(kind) if x.name not in own}


def load(path: str | os.PathLike[str]) -> Graph:
    if Path(path).suffix.lower() in (".json", ".dot"):
        raise GraphError(f"{path} is for reading, and has no weights; save the graph as .msgpack")
    try:
        return rebuild(unpack(Path(path).read_bytes()))
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except GraphError as error:
        raise GraphError(f"cannot load {path}: {error}") from None
    except Exception as error:  # The file chooses the type of every value.
        raise GraphError(f"{path} is cut, damaged or not a saved graph ({error!r:.200})") from error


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
        if not all(isinstance(name, str) and name for name in record["names"]):
            raise GraphError(f"a tensor cannot have the names {sketch(record['names'])}")
        nodes[-1].names += tuple(record["names"])
    graph.add_outputs({name: _numbered(nodes, n) for name, n in document["outputs"].items()})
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
    fields, attributes = _saved_fields(kind), record["attributes"]
    for name, value in attributes.items():
        if name not in fields:
            raise GraphError(f"{kind.name} has no attribute {name!r:.80} that a file may set")
        # Type rules expect what the ops' own functions pass them, and kernels trust type rules.
        if not is_foreign(kind) and not _SUITS[fields[name]](value):
            raise GraphError(f"the {name} of {kind.name} cannot be {sketch(value)}")
    return kind(**attributes)


def _is_whole(item: object) -> bool:
    return type(item) is int and abs(item) < _LARGEST_SIZE


def _is_dim(item: object) -> bool:
    return isinstance(item, Size) or _is_whole(item)


def _is_per_axis(items: object, suits: Callable[[object], bool]) -> bool:
    return isinstance(items, tuple) and len(items) <= MOST_AXES and all(map(suits, items))


_SUITS: dict[str, Callable[[Any], bool]] = {  # By an attribute's annotation.
    "str": lambda item: isinstance(item, str),
    "int": _is_whole,
    "float": lambda item: isinstance(item, int | float),
    "float | Size": lambda item: isinstance(item, int | float | Size),
    "Dim": _is_dim,
    "Shape": lambda item: _is_per_axis(item, _is_dim),
    "tuple[int, ...]": lambda item: _is_per_axis(item, _is_whole),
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
