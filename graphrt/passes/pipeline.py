"""The passes, in order. The interpreter can run the graph after any of them."""

from __future__ import annotations

from collections.abc import Mapping

from graphrt.graph.graph import Graph
from graphrt.passes.fuse import separate_outputs
from graphrt.passes.merge import merge_products
from graphrt.passes.precision import Profile, pack_weights
from graphrt.passes.prune import prune_rows
from graphrt.passes.simplify import contract, fold_offsets, fold_scales, tidy
from graphrt.simd.targets import Target


def simplify(graph: Graph) -> Graph:
    """The passes that hold for every precision and target."""
    graph = tidy(graph)
    graph = prune_rows(graph)  # Before merging, which would tie a pruned product to whole ones.
    graph = fold_scales(graph)
    return merge_products(graph)


def specialise(
    graph: Graph, precision: str, target: Target, profiles: Mapping[str, Profile] = {}
) -> Graph:
    """A simplified graph, made ready to fuse."""
    graph = pack_weights(graph, precision, target, profiles)
    graph = fold_offsets(graph)
    graph = contract(graph)
    return separate_outputs(graph)
