"""Follow a node through the passes, to the node that does its work in the end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from graphrt.graph.graph import Graph
from graphrt.graph.tensor import Tensor


def heirs(stages: Sequence[Graph]) -> dict[Tensor, Tensor]:
    """For the nodes of the first stage that still count, their heirs in the last."""
    found = {node: node for node in stages[0].nodes() if node.varies}
    for before, after in itertools.pairwise(stages):
        step = _heirs(before, after)
        found = {node: step[heir] for node, heir in found.items() if heir in step}
    return found


def _heirs(before: Graph, after: Graph) -> dict[Tensor, Tensor]:
    users, live = before.users(), set(after.nodes())
    images = {node: after.rebuilt.get(node, node) for node in before.nodes() if node.varies}
    claimed = set(images.values())

    def made_for(image: Tensor) -> list[Tensor]:
        nodes, seen = [image], {image}
        for node in nodes:
            fresh = [x for x in node.inputs if x.varies and x not in claimed and x not in seen]
            nodes += fresh
            seen.update(fresh)
        return nodes

    candidates: dict[Tensor, list[Tensor]] = {}
    for node, image in reversed(images.items()):
        # A node that has gone was taken up into whatever its readers became.
        readers = (candidates[x] for x in users[node] if x is not None)
        candidates[node] = made_for(image) if image in live else next(filter(None, readers), [])

    def likeness(old: Tensor, new: Tensor) -> tuple[bool, ...]:
        kin = old.op.name == new.op.name or old.op.family == new.op.family == "product"
        return kin and old.shape == new.shape, kin

    return {
        node: max(choices, key=lambda new: likeness(node, new))
        for node, choices in candidates.items()
        if choices
    }
