"""The passes, in order. The interpreter can run the graph after any of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from graphrt.graph.graph import Graph
from graphrt.passes.diagonals import tabulate_distances
from graphrt.passes.encoded import keep_encoded, spare_large_models
from graphrt.passes.fuse import separate_outputs
from graphrt.passes.merge import merge_products
from graphrt.passes.precision import Calibration, pack_weights
from graphrt.passes.prune import prune_rows
from graphrt.passes.simplify import contract, fold_offsets, fold_scales, tidy
from graphrt.simd.targets import Target

Passes = dict[str, Callable[[Graph], Graph]]

# These hold for every precision and target, and leave only ops that a builder could have used.
GENERAL: Passes = {
    "tidy": tidy,
    "spare_large_models": spare_large_models,
    "prune_rows": prune_rows,  # Before merging, which would tie a pruned product to whole ones.
    "fold_scales": fold_scales,
    "merge_products": merge_products,
}


def all_passes(
    precision: str, target: Target, calibrations: Mapping[str, Calibration] = {}
) -> Passes:
    """From a graph as built to one that is ready to fuse."""
    return GENERAL | {
        "keep_encoded": lambda graph: keep_encoded(graph, precision, target),
        "pack_weights": lambda graph: pack_weights(graph, precision, target, calibrations),
        "tabulate_distances": tabulate_distances,
        "fold_offsets": fold_offsets,
        "contract": contract,
        "separate_outputs": separate_outputs,
    }


def apply(passes: Passes, graph: Graph) -> Graph:
    return functools.reduce(lambda graph, each: each(graph), passes.values(), graph)
