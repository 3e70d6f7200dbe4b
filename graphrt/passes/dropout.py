"""Add dropout where BERT has it, found by the graph's shape, so that builders need say nothing."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import Size
from graphrt.graph.sources import constant
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.arithmetic import Add
from graphrt.ops.products import MulMat
from graphrt.ops.rows import SoftMax
from graphrt.ops.training import Noise
from graphrt.passes.rewrite import Rebuilt, rewrite


class Rates(NamedTuple):
    embeddings: float
    branches: float
    attention: float
    head: float


def add_dropout(graph: Graph, seed: Tensor, given: Rates, head: str) -> Graph:
    """On the embeddings, each branch as it joins the residual stream, and attention's weights.

    The product that is named `head` has its input dropped too.
    """
    rates, sites = dict[Tensor, float](), itertools.count()
    for node in graph.nodes():
        if "embeddings" in node.names:
            rates[node] = given.embeddings
        if isinstance(node.op, SoftMax) and sum(isinstance(x, Size) for x in node.shape) > 1:
            rates[node] = given.attention
        if head in node.names and (product := _product_of(node)) is not None:
            rates[product.inputs[1]] = given.head
        addends = node.inputs if isinstance(node.op, Add) else ()
        for branch, stream in itertools.permutations(addends, 2):
            joins = stream.varies is Varies.BY_SEQUENCE and stream.shape == branch.shape
            if joins and _product_of(branch) is not None and stream in set(ancestry([branch])):
                rates[branch] = given.branches

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if not (rate := rates.get(node)):
            return None
        site = constant("site", next(sites))()  # As data, so that layers share their kernels.
        kept = Noise(node.shape)(seed, site) >= round(rate * 2**32) - 2**31
        x = Tensor(node.op, [new[operand] for operand in node.inputs])
        return ops.where(kept, x * (1 / (1 - rate)), 0.0)

    return rewrite(graph, rule)


def _product_of(node: Tensor) -> Tensor | None:
    """If the node is a product, or one with a bias."""
    biased = isinstance(node.op, Add) and node.inputs[1].varies < Varies.BY_SEQUENCE
    node = node.inputs[0] if biased else node
    return node if isinstance(node.op, MulMat) else None
