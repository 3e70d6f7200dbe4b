"""A plan for people to read: its steps and its arena."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphrt.codegen.driver import kernel_names
from graphrt.drawing.boxes import printable
from graphrt.graph.graph import Graph
from graphrt.graph.origin import brief
from graphrt.graph.picture import summary
from graphrt.graph.sizes import Size
from graphrt.graph.tensor import Tensor
from graphrt.graph.text import line
from graphrt.ops.encoded import EncodedMulMat
from graphrt.ops.products import MulMat, Product
from graphrt.ops.rows import SoftMax
from graphrt.ops.runs import RunRows
from graphrt.passes.groups import (
    AttentionGroup,
    DenseGroup,
    Group,
    ProductGroup,
    is_free,
    is_shared,
)
from graphrt.schedule.arena import peak
from graphrt.schedule.plan import Plan, Zone

_ARITHMETIC = ("add", "sub", "mul", "div", "mul_add", "cast", "where", "maximum", "cont")
_QUANTISING = ("hadamard", "reduce_row", "sqrt", "magnitude", "half_product", "concat")


class Schedule:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan, self.numbers = graph, plan, graph.numbers()
        self.groups, self.kernels = [step.group for step in plan.steps], kernel_names(plan)
        self._users = graph.users()

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        places = {
            self.plan.tensors[slot]: f"at {zone.offsets[slot]} * {zone.extent} until step {last}"
            for zone in self.plan.zones
            for slot, (_, _, last) in zone.lifetimes.items()
        }
        for number, (group, kernel) in enumerate(zip(self.groups, self.kernels, strict=True)):
            yield f"step {number}: {kernel}, {gist(group)}"
            if verdict := self.verdict(group):
                yield f"  # {verdict}"
            for x in group.operands:
                source = summary(x, short=True) if is_shared(x) else x.op.name
                yield printable(f"  read %{self.numbers[x]} : {x.type}  # {source}")
            yield from (f"  {line(node, self.numbers, origins=True)}" for node in group.nodes)
            yield from (f"  write %{self.numbers[x]} {places.get(x, 'out')}" for x in group.outputs)
        for name, x in self.graph.outputs.items():
            yield f"output {name!r} = %{self.numbers[x]}"
        yield from (f"arena: {describe_zone(zone)}" for zone in self.plan.zones)

    def verdict(self, group: Group) -> str | None:
        """Whether an attention fused; None for a group that does not look like one."""
        if isinstance(group, AttentionGroup):
            skips = "" if group.visible is None else ", and skips hidden keys"
            return f"{_place(group.scores)}: fused in {group.dtype}{skips}"
        if not isinstance(group, ProductGroup) or not isinstance(group.product.op, MulMat):
            return None
        square = all(isinstance(dim, Size) for dim in group.product.shape[-2:])
        weighed = any(x is not None and isinstance(x.op, SoftMax) for x in self._users[group.root])
        if square or weighed:
            return f"{_place(group.product)}: stored and not fused, because {group.obstacle}"
        return None

    def as_data(self) -> dict[str, Any]:
        steps = [
            {"kernel": kernel, "verdict": self.verdict(group)}
            | {
                key: [self.numbers[x] for x in getattr(group, key)]
                for key in ("operands", "nodes", "outputs")
            }
            for group, kernel in zip(self.groups, self.kernels, strict=True)
        ]
        zones = [
            {
                "extent": str(zone.extent),
                "size": zone.size,
                "peak": peak(zone.lifetimes.values()),
                "buffers": [
                    {"node": self.numbers[self.plan.tensors[slot]], "offset": zone.offsets[slot]}
                    | lifetime._asdict()
                    for slot, lifetime in zone.lifetimes.items()
                ],
            }
            for zone in self.plan.zones
        ]
        return {"steps": steps, "arena": zones}


def _place(scores: Tensor) -> str:
    return f"mul_mat {scores.type} at {brief(scores.origin)}"


def describe_zone(zone: Zone) -> str:
    unit, live = "sequence" if zone.extent == 1 else zone.extent, peak(zone.lifetimes.values())
    return f"{zone.size:,} bytes per {unit}; at most {live:,} are live at once"


def gist(group: Group) -> str:
    """What a kernel does, in a few words."""
    names = [x.op.name for x in group.nodes if not (is_free(x) or isinstance(x.op, Product))]
    dull = _ARITHMETIC + (_QUANTISING if "quantize" in names else ())
    telling = [name for name in names if name not in dull]
    if isinstance(group, DenseGroup):
        op, (w, x, *_) = group.product.op, group.product.inputs
        assert isinstance(op, Product)
        rows = x.inputs[0] if isinstance(x.op, RunRows) else x
        kind = f"{op.encoding} by {op.rows.dtype}" if isinstance(op, EncodedMulMat) else rows.dtype
        telling.insert(0, f"{kind} {op.depth(w, x)} to {group.product.shape[-1]}")
    return ", ".join(dict.fromkeys(telling or [node.op.name for node in group.nodes]))
