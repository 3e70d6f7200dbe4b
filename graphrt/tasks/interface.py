"""What the tasks expect of a graph. One that comes from a file is held to it before it runs."""

from __future__ import annotations

from collections.abc import Mapping

from graphrt.graph.graph import Graph
from graphrt.graph.op import Type
from graphrt.graph.sizes import Shape, as_dim, as_shape, magnitude, product, terms
from graphrt.graph.sources import Input, Stored
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.models.context import ONCE
from graphrt.ops.lookups import appends
from graphrt.ops.stored import leaves
from graphrt.tasks.classification import LOGITS
from graphrt.tasks.embedding import POOLED, PROJECTED
from graphrt.tasks.usage import Usage

_INPUTS = {"ids": "n", "segments": "n", "masks": "m"}
_ANY = 0  # Any fixed width.
_SPARE_ELEMENTS, _HIGHEST_POWER = 2**24, 3
_TRIAL_LENGTH, _ELEMENTS_PER_WEIGHT = 64, 512  # Of all the tensors together.


def check_interface(graph: Graph, usage: Usage) -> None:
    _check_sizes(graph)
    if usage.generation:
        _check_decoder(graph)
    else:
        _check_encoder(graph, usage)


def _check_decoder(graph: Graph) -> None:
    wanted = {"ids": "n"} | ({"source": "m"} if "source" in graph.inputs else {})
    _check_inputs({name: x for name, x in graph.inputs.items() if name not in graph.states}, wanted)
    for name in graph.states:
        state, value = graph.inputs[name], graph.outputs.get(name)
        grown = (as_dim("past") + as_dim("n"), *[_ANY] * (state.ndim - 1))
        if value is None or not (
            appends(value) and value.inputs[0] is state and _fits(value.type, grown)
        ):
            raise ValueError(f"its graph's {name} does not grow by a row for each token")
        if state.shape[0] != "past":
            raise ValueError(f"its graph's {name} does not have a row for each past token")
    once = [x for name, x in graph.names.items() if name.startswith(ONCE)]
    if any(node.lengths - {"m"} for node in ancestry(once)):
        raise ValueError("what its graph works out once depends on more than the source")
    width = graph.outputs["next"].shape[-1]
    for entry, output, shape in (("generate", "next", (_ANY,)), ("logits", "logits", ("n", width))):
        if graph.entries.get(entry) != (output, *graph.states) or not _fits(
            graph.outputs[output].type, as_shape(shape)
        ):
            raise ValueError(f"its graph's entry {entry} does not give {output}")
    if set(graph.entries) != {"generate", "logits"} or not graph.states:
        raise ValueError("its graph is not a decoder's")


def _check_inputs(inputs: Mapping[str, Tensor], wanted: Mapping[str, str]) -> None:
    declared = {name: Input(name, as_shape(size), "i32") for name, size in wanted.items()}
    if {name: tensor.op for name, tensor in inputs.items()} != declared:
        raise ValueError(f"its graph does not take {' and '.join(wanted)}")


def _check_encoder(graph: Graph, usage: Usage) -> None:
    wanted = {name: _INPUTS[name] for name in _INPUTS if name != "masks" or name in graph.inputs}
    _check_inputs(graph.inputs, wanted)
    count = len(usage.labels) or -1
    entries = {
        "encode": ("hidden", ["n", _ANY]),
        "embed": ("embedding", [_ANY]),
        "classify": ("scores", [count]),
        "score": ("relevance", [1]),
        "tag": ("tags", ["n", count]),
        "answer": ("answer_logits", ["n", 2]),
        "fill_mask": ("words", ["m", _ANY]),
    }
    for entry in {"encode", "embed", *graph.entries} & set(entries):
        output, shape = entries[entry]
        if graph.entries.get(entry) != (output,) or not _fits(
            graph.outputs[output].type, as_shape(shape)
        ):
            raise ValueError(f"its graph's entry {entry} does not give {output}")
    rows = {POOLED: _ANY, PROJECTED: _ANY}
    for name, width in (
        rows | ({LOGITS: count} if {"classify", "score"} & set(graph.entries) else {})
    ).items():
        if name not in graph.names or not _fits(graph.names[name].type, (1, width)):
            raise ValueError(f"its graph has no row named {name}")


def _fits(found: Type, shape: Shape) -> bool:
    sizes = zip(found.shape, shape, strict=False)
    alike = all(a == b or (b == _ANY and isinstance(a, int)) for a, b in sizes)
    return alike and (found.dtype, len(found.shape)) == ("f32", len(shape))


def _check_sizes(graph: Graph) -> None:
    """A few bytes of a file could otherwise ask for all the time and memory that there is."""
    room = _SPARE_ELEMENTS + sum(magnitude(product(x.shape)) for x in leaves(graph))
    for shape, node in {node.shape: node for node in graph.nodes()}.items():
        size = product(shape)
        if magnitude(size) > room or len(terms(size)[0][0]) > _HIGHEST_POWER:
            raise ValueError(f"its graph has a {node.op.name} too large for its weights")
    nodes = graph.nodes()
    sizes = {shape: magnitude(product(shape), _TRIAL_LENGTH) for shape in {x.shape for x in nodes}}
    stored = sum({x.key: sizes[x.shape] for x in nodes if isinstance(x.op, Stored)}.values())
    if sum(sizes[x.shape] for x in nodes) > 2 * _SPARE_ELEMENTS + _ELEMENTS_PER_WEIGHT * stored:
        largest = max(nodes, key=lambda x: sizes[x.shape])
        raise ValueError(f"its {largest.op.name} is too large for its weights: {largest.type}")
