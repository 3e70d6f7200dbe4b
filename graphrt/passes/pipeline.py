"""The passes, in order."""

from __future__ import annotations

from graphrt.graph.graph import Graph
from graphrt.passes.fuse import separate_outputs
from graphrt.passes.merge import merge_products
from graphrt.passes.precision import pack_weights
from graphrt.passes.prune import prune_rows
from graphrt.passes.simplify import contract, fold_scales, tidy
from graphrt.simd.targets import Target


def optimise(graph: Graph, precision: str, target: Target) -> Graph:
    """The graph as it will be fused. The interpreter can still run it."""
    graph = tidy(graph)
    graph = prune_rows(graph)  # Before merging, which would tie a pruned product to whole ones.
    graph = fold_scales(graph)
    graph = merge_products(graph)
    graph = pack_weights(graph, precision, target)
    graph = contract(graph)
    return separate_outputs(graph)
