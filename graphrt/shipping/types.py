"""Which type each tensor is stored in. That goes by its part in the graph, not by its name."""

from __future__ import annotations

from collections.abc import Iterator

from graphrt.graph.encodings import row_bytes
from graphrt.graph.graph import Graph
from graphrt.graph.sizes import fixed
from graphrt.graph.tensor import Tensor
from graphrt.ops.encoded import leaves
from graphrt.ops.lookups import GetRows
from graphrt.ops.numbers import ARRAY_LABEL
from graphrt.ops.products import MulMat
from graphrt.passes.groups import is_free
from graphrt.passes.rewrite import Users

# For each type, those for the matrices and for the table of words: the first that fits the rows.
# An error in a word's row reaches every layer undiluted, so the table gets more bits.
TYPES = {
    "f32": (["f32"], ["f32"]),
    "f16": (["f16"], ["f16"]),
    "q8_0": (["q8_0", "f16"], ["q8_0", "f16"]),
    "q4_0": (["q4_0", "f16"], ["q6_k", "q5_0", "f16"]),
    "q4_1": (["q4_1", "f16"], ["q6_k", "q5_1", "f16"]),
}
_FEWEST_ROWS = 32


def choose_types(graph: Graph, asked: str) -> dict[Tensor, str]:
    (matrices, words), users, types = TYPES[asked], graph.users(), {}
    for tensor, (stored, _) in leaves(graph).items():
        uses = list(_uses(tensor, users))
        if tensor.dtype != "f32" or tensor.ndim < 2 or stored.label == ARRAY_LABEL:
            choices = [tensor.dtype]  # Norms, biases and a builder's own numbers stay exact.
        elif fixed(tensor.shape[-2]) < _FEWEST_ROWS:
            choices = matrices[-1:]  # A head's few rows decide too much, and would save nothing.
        elif any(isinstance(x.op, GetRows) and x.inputs[1] is graph.inputs["ids"] for x in uses):
            choices = words
        else:
            choices = matrices if any(isinstance(x.op, MulMat) for x in uses) else matrices[-1:]
        width = fixed(tensor.shape[-1]) if tensor.ndim else 1
        types[tensor] = next(dtype for dtype in choices if row_bytes(dtype, width))
    return types


def _uses(tensor: Tensor, users: Users) -> Iterator[Tensor]:
    """The nodes whose first operand is this tensor, or a view of it."""
    for user in users[tensor]:
        if user is not None and user.inputs[0] is tensor:
            yield from _uses(user, users) if is_free(user) else [user]
