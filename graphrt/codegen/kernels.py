"""One function per distinct group. Layers that differ only in their weights share one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from graphrt.codegen.attention import emit_attention, emit_product
from graphrt.codegen.dense import emit_dense
from graphrt.codegen.frame import Batch, Frame
from graphrt.codegen.rows import emit_rows
from graphrt.codegen.totals import emit_total
from graphrt.errors import GraphError
from graphrt.graph.origin import blaming
from graphrt.graph.sizes import Dim
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Elementwise, RowOp, broadcast
from graphrt.passes.groups import (
    AttentionGroup,
    DenseGroup,
    Group,
    ProductGroup,
    RowGroup,
    TotalGroup,
    is_shared,
    is_state,
)
from graphrt.simd.kernel import Kernel
from graphrt.simd.module import Module
from graphrt.simd.targets import Target
from graphrt.simd.values import Pointer, Value

_TEMPLATES: dict[type[Group], Any] = {
    RowGroup: emit_rows,
    DenseGroup: emit_dense,
    ProductGroup: emit_product,
    AttentionGroup: emit_attention,
    TotalGroup: emit_total,
}


@dataclass
class Compiled:
    """Called as `function(job, lengths, arguments, scratch, part)`."""

    function: Any
    scratch_bytes: Dim


def define_kernel(
    module: Module, name: str, group: Group, lengths: Sequence[str], public: bool = False
) -> Compiled:
    compiled = Compiled(None, 0)

    def body(
        k: Kernel, job: Pointer, table: Pointer, arguments: Pointer, scratch: Pointer, part: Value
    ) -> None:
        frame = Frame(Batch(k, job, table, lengths), group, arguments, scratch, part)
        _TEMPLATES[type(group)](frame, group)
        compiled.scratch_bytes = frame.scratch_bytes

    compiled.function = module.define(name, ["i64*", "i64*", "i64*", "u8*", "i64"], body, public)
    return compiled


def lowering(node: Tensor, target: Target) -> str:
    """The LLVM IR of one node alone. It shows up a faulty op, and stands for that op's code."""
    if not isinstance(node.op, Elementwise | RowOp):
        raise GraphError(f"op {node.op.name!r} must be an rt.Elementwise or an rt.RowOp")
    module, group = Module(target), RowGroup(node, {node}, nodes=[node], outputs=[node])
    with blaming(f"emit of {node.op.name}, used at {node.origin},"):
        if isinstance(node.op, Elementwise) and node.shape != broadcast(
            x.shape for x in node.inputs
        ):
            raise GraphError(f"an elementwise op cannot change its operands' shape to {node.type}")
        lengths = node.lengths.union(*(operand.lengths for operand in node.inputs))
        define_kernel(module, "alone", group, sorted(lengths))
    return str(module)


def structure(group: Group) -> Hashable:
    """Equal for groups whose kernels would be the same code."""
    operands = group.operands
    numbers = {tensor: number for number, tensor in enumerate([*operands, *group.nodes])}

    def numbered(item: object) -> Hashable:
        if isinstance(item, list | tuple | set):
            return (frozenset if isinstance(item, set) else tuple)(map(numbered, item))
        return numbers[item] if isinstance(item, Tensor) else repr(item)

    return (
        type(group).__name__,
        tuple((x.type, is_shared(x), is_state(x)) for x in operands),
        tuple((node.op.code_recipe, numbered(node.inputs)) for node in group.nodes),
        tuple(numbered(getattr(group, field.name)) for field in fields(group) if field.compare),
    )
