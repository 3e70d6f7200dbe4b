"""Reverse-mode differentiation. Each op knows its own gradient; this walks them backwards."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

from graphrt import ops
from graphrt.errors import GraphError
from graphrt.graph.op import Varies
from graphrt.graph.origin import blaming
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.lookups import ScatterRows
from graphrt.ops.products import MulMat
from graphrt.ops.training import TotalOf, TotalProduct, TotalRows
from graphrt.ops.views import Permute


def gradient_terms(loss: Tensor, sources: Collection[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each source with a term of the gradient of the sum of `loss`; one for each of its uses.

    Terms come as soon as they are known, so that what is made of them can free memory early.
    """
    nodes, depends = ancestry([loss]), set(sources)
    for node in nodes:
        if node.dtype == "f32" and not depends.isdisjoint(node.inputs):
            depends.add(node)
    terms: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    terms[loss].append(ops.broadcast_to(ops.cont(1.0), loss.shape))
    for node in reversed(nodes):
        if not (node in depends and node.inputs and terms[node]):
            continue
        with blaming(f"the gradient of {node.op.name}"):
            found = node.op.gradient(node, functools.reduce(operator.add, terms.pop(node)))
            pairs = [(x, term) for x, term in zip(node.inputs, found, strict=True) if x in depends]
        for x, term in pairs:
            if term is not None:
                term = _unbroadcast(term, x, node)
                term.origin = node.origin
                if x.inputs:
                    terms[x].append(term)
                else:
                    yield x, term


def _unbroadcast(term: Tensor, x: Tensor, node: Tensor) -> Tensor:
    shape = (1,) * (term.ndim - x.ndim) + x.shape
    pairs = zip(shape, term.shape, strict=True)
    if len(shape) != term.ndim or any(a not in (1, b) for a, b in pairs):
        raise GraphError(f"the gradient of {node.op.name} gives {term.type} for {x.type}")
    for axis, size in enumerate(shape):  # Outer axes first: their sums keep the lanes busy.
        term = term if term.shape[axis] == size else ops.sum(term, axis, keepdims=True)
    return ops.reshape(term, x.shape)


def total(term: Tensor, number: int) -> Tensor:
    """A term summed over a batch's sequences, without ever storing it for each one."""
    if isinstance(term.op, ScatterRows) and term.ndim == 2 and isinstance(term.op.size, int):
        return TotalRows(number, term.op.size)(*term.inputs)
    if isinstance(term.op, MulMat) and all(x.op == Permute((1, 0)) for x in term.inputs):
        rows = [x.inputs[0] for x in reversed(term.inputs)]
        if all(x.varies is Varies.BY_SEQUENCE for x in rows):
            return TotalProduct(number)(*rows)
    return TotalOf(number)(term)
