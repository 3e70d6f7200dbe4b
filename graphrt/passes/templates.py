"""Find the nodes that a product's kernel takes with it: epilogues, and whole attentions."""

from __future__ import annotations

from collections.abc import Callable, Container

from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.origin import brief
from graphrt.graph.tensor import Tensor
from graphrt.ops.kinds import Elementwise
from graphrt.ops.products import MulMat, Product, RelativeMulMat, SharedProduct
from graphrt.ops.rows import SoftMax
from graphrt.ops.training import Total
from graphrt.ops.views import Permute
from graphrt.passes.groups import (
    AttentionGroup,
    DenseGroup,
    Group,
    ProductGroup,
    TotalGroup,
    is_shared,
)
from graphrt.passes.rewrite import Users, sole_user
from graphrt.passes.simplify import as_mask

_LONGEST_EPILOGUE = 32


def claim_products(graph: Graph, attention: str) -> dict[Tensor, Group]:
    """The group of each node that belongs to the core of a product's kernel."""
    users = graph.users()
    claims: dict[Tensor, Group] = {}
    # A relative product is a term of some attention's logits, and must not take them from it.
    for node in sorted(graph.nodes(), key=lambda node: isinstance(node.op, RelativeMulMat)):
        if isinstance(node.op, Total):
            claims[node] = TotalGroup(node)
        elif isinstance(node.op, Product) and node.varies and node not in claims:
            if _spans_sequences(node):
                group, core = _dense(node, users, claims)
            else:
                group, core = _within_sequence(node, users, claims, attention)
            claims |= dict.fromkeys(core, group)
    return claims


def _spans_sequences(product: Tensor) -> bool:
    w, x, *_ = product.inputs
    shared = w.ndim == 2 and is_shared(w) and x.varies is Varies.BY_SEQUENCE
    return (shared and isinstance(product.op, MulMat)) or isinstance(product.op, SharedProduct)


def _dense(product: Tensor, users: Users, taken: Container[Tensor]) -> tuple[Group, list[Tensor]]:
    def ignores_sequences(x: Tensor) -> bool:
        """Whether a row's number in the batch is enough to find its part of `x`."""
        if is_shared(x):
            return set(x.shape[:-1]) <= {1}
        return x.varies is Varies.BY_SEQUENCE and x.shape[:-1] == product.shape[:-1]

    core = _epilogue(product, users, taken, ignores_sequences)
    return DenseGroup(core[-1], product), core


def _within_sequence(
    product: Tensor, users: Users, taken: Container[Tensor], dtype: str
) -> tuple[Group, list[Tensor]]:
    core = _epilogue(product, users, taken)
    logits, relative = core[-1], isinstance(product.op, RelativeMulMat)
    context = "it is a relative_mul_mat" if relative else _context(logits, users)
    if isinstance(context, Tensor):
        core += [context.inputs[1], *_epilogue(context, users, taken)]
    result, after = core[-1], sole_user(core[-1], users)
    last_axes = (result.ndim - 1, result.ndim - 2)[: 2 if result.dtype == "f32" else 1]
    if after is not None and isinstance(after.op, Permute) and after.op.axes[-1] in last_axes:
        core.append(after)  # Rows move whole or become columns; the kernel can write them so.
    dtype = dtype if isinstance(product.inputs[0].shape[-1], int) else "f32"
    if isinstance(context, str):
        dtype = dtype if relative else "f32"
        return ProductGroup(core[-1], product, result, dtype, obstacle=context), core
    mask = as_mask(logits)
    visible = mask[0] if mask and mask[0] not in set(core) else None
    return AttentionGroup(core[-1], context, result, dtype, product, logits, visible), core


def _context(logits: Tensor, users: Users) -> Tensor | str:
    """The product that makes an attention of these logits, or else why there is none."""
    weights = sole_user(logits, users)
    if weights is None:
        return f"its scores go to {_readers(logits, users)}, where only one soft_max may read them"
    if not isinstance(weights.op, SoftMax):
        return (
            f"its scores go to {_readers(logits, users)}; between the product and soft_max there "
            f"may be up to {_LONGEST_EPILOGUE - 1} elementwise ops that keep the shape, and no "
            "other product's scores"
        )
    context = sole_user(weights, users)
    if context is None or not isinstance(context.op, MulMat):
        return f"its weights go to {_readers(weights, users)}, where only one mul_mat may read them"
    if context.inputs[1] is not weights:
        return f"its weights are the first operand of {_readers(weights, users)}, not the second"
    if context.shape[:-1] != weights.shape[:-1]:
        return f"its weights are broadcast over a larger stack by {_readers(weights, users)}"
    return context


def _readers(tensor: Tensor, users: Users) -> str:
    names = (
        "an output" if x is None else f"{x.op.name} at {brief(x.origin)}" for x in users[tensor]
    )
    return " and ".join(names)


def _epilogue(
    product: Tensor,
    users: Users,
    taken: Container[Tensor],
    can_read: Callable[[Tensor], bool] = lambda x: True,
) -> list[Tensor]:
    """The product and the longest run of elementwise nodes after it with a single way out."""
    run, closed = [product], 1
    waiting = set(users[product])
    while None not in waiting and len(run) < _LONGEST_EPILOGUE:
        node = min((user for user in waiting if user is not None), key=lambda user: user.serial)
        fits = isinstance(node.op, Elementwise) and node.shape == product.shape
        if not fits or node in taken or not all(map(can_read, set(node.inputs) - set(run))):
            break
        run.append(node)
        waiting.remove(node)
        closed = closed if waiting else len(run)
        waiting |= set(users[node])
    return run[:closed]
