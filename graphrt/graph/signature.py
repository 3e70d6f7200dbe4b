"""What a graph takes and gives. Every array is checked against this before anything runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.errors import GraphError, InputError
from graphrt.graph.graph import Graph
from graphrt.graph.op import DTYPES, Array, Type
from graphrt.graph.sizes import Dim, Size, evaluate, magnitude, names_in, product, spell, terms
from graphrt.graph.sources import convert
from graphrt.graph.tensor import ancestry

# In a tensor, stored or not. Each is far past any memory.
_MOST_ELEMENTS, _MOST_AT_LENGTH_ONE = 2**48, 2**36


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Type]
    outputs: dict[str, Type]
    states: list[str]
    unused: list[str]  # Inputs that only other entry points read.
    lengths: list[str]
    requirements: dict[Size, str]  # Sizes that must not be negative, and who says so.
    squares: set[Dim]  # Sizes that grow faster than the inputs do.

    @staticmethod
    def of(graph: Graph) -> Signature:
        nodes = ancestry(graph.outputs.values())
        needed = {length for node in nodes for length in node.lengths}
        read = set(nodes)
        inputs = {name: x.type for name, x in graph.inputs.items() if x in read}
        for name, x in graph.inputs.items():  # An input may be needed for its length alone.
            if x.lengths & (needed - names_in(tuple(inputs.values()))):
                inputs[name] = x.type
        sizes = {shape: product(shape) for shape in {node.shape for node in nodes}}
        if huge := {x for x, size in sizes.items() if magnitude(size) > _MOST_AT_LENGTH_ONE}:
            node = next(node for node in nodes if node.shape in huge)
            raise GraphError(
                f"{node.op.name} at {node.origin} gives {node.type}, "
                "which has more elements than any memory holds"
            )
        return Signature(
            inputs,
            {name: tensor.type for name, tensor in graph.outputs.items()},
            graph.states,
            [name for name in graph.inputs if name not in inputs],
            sorted(names_in(tuple(inputs.values()))),
            {
                size: f"{node.op.name} at {node.origin}"
                for node in reversed(nodes)
                for size in node.requires
                if isinstance(size, Size) and may_be_negative(size)
            },
            {size for size in sizes.values() if len(terms(size)[0][0]) > 1},
        )

    def bind(self, given: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int]]:
        """One sequence's inputs as checked arrays, and the lengths that their shapes give."""
        if unknown := set(given) - {*self.inputs, *self.unused}:
            raise InputError(f"there is no input {unknown.pop()!r}; give {list(self.inputs)}")
        arrays: dict[str, Array] = {}
        lengths: dict[str, int] = {}
        for name, wanted in self.inputs.items():
            if name in given:
                array, _ = convert(given[name], f"input {name!r}", wanted.dtype)
            elif name in self.states:
                empty = [0 if isinstance(dim, Size) else dim for dim in wanted.shape]
                array = np.zeros(empty, DTYPES[wanted.dtype])
            else:
                raise InputError(f"input {name!r} is missing; it is {wanted}")
            expected: list[Dim] = list(wanted.shape)
            for axis, (dim, size) in enumerate(zip(wanted.shape, array.shape, strict=False)):
                if isinstance(dim, Size):
                    expected[axis] = lengths.setdefault(str(dim), size)
            if list(array.shape) != expected:
                raise InputError(
                    f"input {name!r} has shape {spell(array.shape)} but must be "
                    f"{spell(wanted.shape)}{_where(lengths, wanted.shape)}"
                )
            arrays[name] = array
        return arrays, lengths

    def unmet(self, lengths: Mapping[str, int]) -> str | None:
        """Why the graph cannot run with these lengths, if it cannot."""
        for size, who in self.requirements.items():
            if evaluate(size, lengths) < 0:
                return f"{who} needs {size} >= 0, which fails{_where(lengths, size)}"
        for square in self.squares:
            if evaluate(square, lengths) > _MOST_ELEMENTS:
                return f"a tensor would have over 2**48 elements{_where(lengths, square)}"
        return None


def may_be_negative(size: Dim) -> bool:
    return any(count < 0 for _, count in terms(size))


def _where(lengths: Mapping[str, int], sizes: object) -> str:
    known = [f"{name} = {lengths[name]}" for name in sorted(names_in(sizes) & set(lengths))]
    return f" with {', '.join(known)}" if known else ""
