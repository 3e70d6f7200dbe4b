"""A graph names the inputs, outputs, state and entry points of a computation on one sequence."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphError
from graphrt.graph.op import Array, as_dtype
from graphrt.graph.origin import located
from graphrt.graph.sizes import Size, as_shape
from graphrt.graph.sources import Input, Parameter, Source, State, constant
from graphrt.graph.tensor import Tensor, ancestry

if TYPE_CHECKING:
    import networkx as nx


class Graph:
    __slots__ = ("__weakref__", "entries", "inputs", "outputs", "rebuilt")  # No other has effect.

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}  # State included.
        self.outputs: dict[str, Tensor] = {}  # A state's next value goes under the state's name.
        self.entries: dict[str, tuple[str, ...]] = {}
        self.rebuilt: Mapping[Tensor, Tensor] = {}  # If a pass made it: what each old node became.

    @located
    def input(self, name: str, shape: Iterable[int | str | Size], dtype: str = "f32") -> Tensor:
        """An array given for each sequence. A string in the shape names a length."""
        return self.declare(Input(name, as_shape(shape), as_dtype(dtype)))

    @located
    def state(self, name: str, shape: Iterable[int | str | Size], dtype: str = "f32") -> Tensor:
        """An array that each sequence keeps between runs; `update` gives its next value."""
        return self.declare(State(name, as_shape(shape), as_dtype(dtype)))

    @located
    def constant(self, name: str, array: Any) -> Tensor:
        """Fixed numbers, which the compiler may fold and pack."""
        return constant(name, array)()

    @located
    def parameter(self, name: str, array: Array) -> Tensor:
        """A float32 array that programs read in place, so that it can be changed between runs."""
        if not isinstance(array, np.ndarray):
            raise GraphError(f"parameter {name!r} must be a NumPy array")
        return Parameter(name, array, "f32")()

    def declare(self, source: Input) -> Tensor:
        _check_new(source.label, self.inputs)
        if isinstance(source, State):
            _check_new(source.label, self.outputs)
        self.inputs[source.label] = source()
        return self.inputs[source.label]

    @located
    def output(self, name: str, tensor: Tensor) -> None:
        _check_new(name, self.outputs)  # Before it is hashed.
        self.add_outputs({name: tensor})

    def add_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        """Several at once, for one walk over the graph."""
        states = set(self.states)
        for name, tensor in outputs.items():
            _check_new(name, self.outputs)
            if not isinstance(tensor, Tensor):
                raise GraphError(f"output {name!r} must be a tensor, not {type(tensor).__name__}")
            if name in states and not _can_become(self.inputs[name], tensor):
                raise GraphError(f"state {name!r} is {self.inputs[name].type}, not {tensor.type}")
        known = {length for source in self.inputs.values() for length in source.lengths}
        nodes = ancestry([*self.outputs.values(), *outputs.values()])
        for node in nodes:
            if isinstance(node.op, Input) and self.inputs.get(node.op.label) is not node:
                raise GraphError(f"an output uses {node.op.label!r}, another graph's input")
            if unknown := node.lengths - known:
                raise GraphError(f"no input has the length {min(unknown)!r} used at {node.origin}")
        _check_ops(nodes)
        _number_names(nodes)
        self.outputs |= outputs

    @located
    def update(self, state: Tensor, value: Tensor) -> None:
        """Say what a state holds after each run. Axes with a named length may change size."""
        if not isinstance(state, Tensor) or not isinstance(state.op, State):
            raise GraphError(f"update takes a tensor from Graph.state, not {state!r}")
        if self.inputs.get(state.op.label) is not state:
            raise GraphError(f"{state.op.label!r} is another graph's state")
        self.output(state.op.label, value)

    def entry(self, name: str, outputs: Iterable[str]) -> None:
        """Name a set of outputs and state updates that can be compiled without the others."""
        _check_new(name, self.entries)
        chosen = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        if unknown := set(chosen) - set(self.outputs):
            raise GraphError(f"entry {name!r} names {min(unknown)!r}, which is not an output")
        self.entries[name] = chosen

    def select(self, entry: str | None) -> Graph:
        """The part that one entry point runs; all of the graph for None."""
        if entry not in (None, *self.entries):
            raise GraphError(f"there is no entry {entry!r}; the graph has {list(self.entries)}")
        names = self.outputs if entry is None else self.entries[entry]
        if not names:
            raise GraphError("the graph has no outputs; name one with Graph.output")
        return self.with_outputs({name: self.outputs[name] for name in names})

    def tap(self, *names: str) -> Graph:
        """The part that computes these named tensors, with them as its outputs. `*` matches any."""
        known = self.names
        if not names:
            raise GraphError(f"say which tensors to give; {_listing(known)}")
        outputs: dict[str, Tensor] = {}
        for name in names:
            pattern = re.compile(re.escape(str(name)).replace(r"\*", ".*"), re.DOTALL)
            if not (found := list(filter(pattern.fullmatch, known))):
                raise GraphError(f"no tensor is named {name!r}; {_listing(known)}")
            outputs |= {each: known[each] for each in found}
        return self.with_outputs(outputs)

    @property
    def names(self) -> dict[str, Tensor]:
        """The tensors that `Tensor.named` marked, and the outputs."""
        return {name: node for node in self.nodes() for name in node.names} | self.outputs

    def with_outputs(self, outputs: Mapping[str, Tensor]) -> Graph:
        graph = Graph()
        graph.inputs, graph.outputs = dict(self.inputs), dict(outputs)
        return graph

    @property
    def states(self) -> list[str]:
        return [name for name, tensor in self.inputs.items() if isinstance(tensor.op, State)]

    def nodes(self) -> list[Tensor]:
        """The inputs and every tensor that an output needs, each after its own inputs."""
        return ancestry([*self.inputs.values(), *self.outputs.values()])

    def numbers(self) -> dict[Tensor, int]:
        """Each node's number, which is the same in every form that the graph is written in."""
        return {node: number for number, node in enumerate(self.nodes())}

    def users(self) -> Mapping[Tensor, list[Tensor | None]]:
        """Who reads each tensor, once per use. None stands for the caller, who reads outputs."""
        users: defaultdict[Tensor, list[Tensor | None]] = defaultdict(list)
        for node in self.nodes():
            for operand in node.inputs:
                users[operand].append(node)
        for tensor in self.outputs.values():
            users[tensor].append(None)
        return users

    def __str__(self) -> str:
        from graphrt.graph.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from graphrt.drawing.page import embedded, page
        from graphrt.graph.picture import node_boxes

        return embedded(page("graphrt", {"Graph": list(node_boxes(self).values())}))

    def to_networkx(self) -> nx.MultiDiGraph[int]:
        """Nodes are numbered as in the text form; an edge's key is the operand's position."""
        import networkx as nx

        numbers = self.numbers()
        graph: nx.MultiDiGraph[int] = nx.MultiDiGraph()
        for node, number in numbers.items():
            graph.add_node(
                number,
                op=node.op.name,
                name=node.op.label if isinstance(node.op, Source) else None,
                shape=node.shape,
                dtype=node.dtype,
                origin=node.origin,
                names=node.names,
                outputs=[name for name, tensor in self.outputs.items() if tensor is node],
            )
            for position, operand in enumerate(node.inputs):
                graph.add_edge(numbers[operand], number, position)
        return graph

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as built, with its stored tensors, as msgpack."""
        from graphrt.graph.saved import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Graph:
        from graphrt.graph.saved import load

        return load(path)


def check_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise GraphError(f"a Graph is needed here, not {type(graph).__name__}")
    return graph


def _check_new(name: str, taken: Mapping[str, object]) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError(f"a name must be a string, not {name!r}")
    if name in taken:
        raise GraphError(f"the name {name!r} is already taken in this graph")


def _check_ops(nodes: Iterable[Tensor]) -> None:
    """Passes, the cache and saved graphs all know an op by its name."""
    first_uses: dict[str, Tensor] = {}
    for node in nodes:
        if type((other := first_uses.setdefault(node.op.name, node)).op) is not type(node.op):
            raise GraphError(
                f"two op classes are called {node.op.name!r}, at {other.origin} and {node.origin}; "
                "rename one, or make what differs an attribute"
            )


def _number_names(nodes: Iterable[Tensor]) -> None:
    taken: dict[str, Tensor] = {}
    counts: Counter[str] = Counter()
    for node in nodes:
        for position, pattern in enumerate(node.names):
            while (name := pattern.replace("#", str(counts[pattern]))) in taken and name != pattern:
                counts[pattern] += 1
            if taken.setdefault(name, node) is not node:
                raise GraphError(
                    f"two tensors are named {name!r}, from {taken[name].origin} and {node.origin}; "
                    "put a # in the name, to have them numbered"
                )
            node.names = (*node.names[:position], name, *node.names[position + 1 :])


def _listing(names: Iterable[str]) -> str:
    forms = dict.fromkeys(re.sub(r"\d+", "*", name) for name in names)
    return f"the names are {', '.join(forms)}"


def _can_become(state: Tensor, value: Tensor) -> bool:
    if state.dtype != value.dtype or state.ndim != value.ndim:
        return False
    return all(isinstance(a, Size) or a == b for a, b in zip(state.shape, value.shape, strict=True))
