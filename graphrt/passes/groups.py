"""The result of fusion: sets of nodes that run as one kernel, with nothing stored between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from graphrt.graph.op import Varies
from graphrt.graph.sources import Parameter, State
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Indexed
from graphrt.ops.lookups import appends
from graphrt.ops.views import Reshape


@dataclass(eq=False)
class Group:
    template: ClassVar[str]
    root: Tensor  # The last node. Groups run in the order of their roots.
    nodes: list[Tensor] = field(default_factory=list, kw_only=True)
    outputs: list[Tensor] = field(default_factory=list, kw_only=True)

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that it reads from memory."""
        inside = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs if x not in inside))


@dataclass(eq=False)
class RowGroup(Group):
    """Runs a row at a time."""

    template = "rows"
    aligned: set[Tensor] = field(default_factory=set)  # Nodes read only in the root's own row.


@dataclass(eq=False)
class DenseGroup(Group):
    """A product of shared weights with the rows of all sequences, and its elementwise epilogue."""

    template = "dense"
    product: Tensor


@dataclass(eq=False)
class ProductGroup(Group):
    """A product within each sequence, and its epilogue up to `result`. The root may permute it."""

    template = "product"
    product: Tensor
    result: Tensor
    dtype: str  # In which it multiplies: "f32" or "i16".
    obstacle: str = field(default="", kw_only=True, compare=False)  # Why it is no attention.


@dataclass(eq=False)
class AttentionGroup(ProductGroup):
    """A product whose rows are the softmax of `logits`, an elementwise function of `scores`."""

    template = "attention"
    scores: Tensor
    logits: Tensor
    visible: Tensor | None  # Where this is false, the logit is -inf.


@dataclass(eq=False)
class TotalGroup(Group):
    """Adds every sequence's share to one output."""

    template = "total"


def home(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one uses, if stored: a reshape has none of its own."""
    while isinstance(tensor.op, Reshape):
        tensor = tensor.inputs[0]
    return tensor


def is_state(tensor: Tensor) -> bool:
    """Whether it is in a state's memory, as the state with more rows after it may be too."""
    return isinstance(home(tensor).op, State) or appends(home(tensor))


def is_free(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Indexed) and tensor.op.free


def is_shared(tensor: Tensor) -> bool:
    """Whether all sequences can read this tensor from the same memory."""
    if tensor.varies is not Varies.BY_RUN:
        return tensor.varies is Varies.NEVER
    # A merging reshape needs its input laid out in memory, as only the parameter itself is.
    while is_free(tensor) and not merges_axes(tensor):
        tensor = tensor.inputs[0]
    return isinstance(home(tensor).op, Parameter)


def merges_axes(tensor: Tensor) -> bool:
    return isinstance(tensor.op, Reshape) and tensor.op.splits(tensor.inputs[0]) is None
