"""Which tensors a file holds, and in what types. That goes by their parts, not their names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphrt.graph.encodings import row_bytes
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import fixed
from graphrt.graph.sources import Input
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.lookups import GetRows
from graphrt.ops.numbers import ARRAY_LABEL
from graphrt.ops.products import MulMat, MulMatId
from graphrt.ops.stored import InPlace, leaves
from graphrt.passes.groups import is_free
from graphrt.passes.rewrite import Users


class Choices(NamedTuple):
    """Each is a list of types, of which the first that fits the rows is taken."""

    matrices: list[str]
    words: list[str]  # An error in a word's row reaches every layer undiluted.
    logits: list[str]  # And one in a decoder's last matrix goes straight to its choice.
    rest: str = "f16"


def _low(*matrices: str) -> Choices:
    words = ["q6_k", "q5_1" if "q4_1" in matrices else "q5_0"]
    return Choices([*matrices], words, ["q6_k", "q8_0"])


TYPES = {
    **{name: Choices([], [], [], name) for name in ("f32", "f16", "bf16")},
    "f8e5m2": Choices(["f8e5m2"], [], []),
    "q8_0": Choices(["q8_0"], ["q8_0"], ["q8_0"]),
    "q4_0": _low("q4_0"),
    "q4_1": _low("q4_1"),
    "q3_k": _low("q3_k", "q4_0"),
    "q2_k": _low("q2_k", "q4_0"),
}
_FEWEST_ROWS = 32


def tensors_of(graph: Graph) -> dict[Tensor, str]:
    """With their names. A product's weights are stored as it reads them, if that is as a view."""
    names = {tensor: stored.label for tensor, (stored, _) in leaves(graph).items()}
    for node in graph.nodes():
        for view in matrices_of(node):
            base = view
            while base not in names and base.op.family == "view":
                base = base.inputs[0]
            if base in names:
                names.setdefault(view, names[base])
    return {x: names[x] for x in ancestry(graph.outputs.values(), stop=names) if x in names}


def matrices_of(node: Tensor) -> list[Tensor]:
    """The constants that it multiplies rows by."""
    if not isinstance(node.op, MulMat | MulMatId):
        return []
    return [x for x in (node.inputs[0], *node.inputs[3:]) if not x.varies]


def choose_types(graph: Graph, names: dict[Tensor, str], asked: str) -> dict[Tensor, str]:
    choices, users, types = TYPES[asked], graph.users(), {}
    matrices = {x for node in graph.nodes() for x in matrices_of(node)}
    last = set(matrices_of(graph.outputs["logits"])) if "logits" in graph.outputs else set()
    for tensor, name in names.items():
        uses = list(_uses(tensor, users))
        exact = name == ARRAY_LABEL or any(isinstance(x.op, InPlace) for x in uses)
        if tensor.dtype != "f32" or tensor.ndim < 2 or exact:
            types[tensor] = tensor.dtype  # Norms, biases, routers and a builder's own numbers.
            continue
        if fixed(tensor.shape[-2]) < _FEWEST_ROWS:
            options = []  # A head's few rows decide too much, and would save nothing.
        elif tensor in last:
            options = choices.logits
        elif any(_looks_up_words(x) for x in uses):
            options = choices.words
        else:
            options = choices.matrices if tensor in matrices else []
        fitting = (x for x in options if row_bytes(x, fixed(tensor.shape[-1])))
        types[tensor] = next(fitting, choices.rest)
    return types


def _looks_up_words(node: Tensor) -> bool:
    ids = node.inputs[-1].op
    return isinstance(node.op, GetRows) and isinstance(ids, Input) and ids.label != "segments"


def _uses(tensor: Tensor, users: Users) -> Iterator[Tensor]:
    """The nodes whose first operand is this tensor, or a view of it."""
    for user in users[tensor]:
        if user is not None and user.inputs[0] is tensor:
            yield user
            yield from _uses(user, users) if is_free(user) else ()
