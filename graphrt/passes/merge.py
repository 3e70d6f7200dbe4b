"""Products that share their rows become one wider product: Q, K and V; gate and up."""

from __future__ import annotations

from collections import defaultdict

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import Dim
from graphrt.graph.tensor import Tensor
from graphrt.ops.arithmetic import Add
from graphrt.passes.encoded import has_constant_weights
from graphrt.passes.rewrite import Rebuilt, Users, rewrite, sole_user


def merge_products(graph: Graph) -> Graph:
    users = graph.users()
    families: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for node in filter(has_constant_weights, graph.nodes()):
        families[node.inputs[1]].append(node)

    # Each node to replace, with its family, the family's biases and its own first column.
    members: dict[Tensor, tuple[list[Tensor], list[Tensor], Dim]] = {}
    for family in families.values():
        if len(family) > 1:
            biases = [bias for product in family if (bias := _bias(product, users)) is not None]
            biases = biases if len(biases) == len(family) else []
            first: Dim = 0
            for product in family:
                end = users[product][0] if biases else product
                assert end is not None
                members[end] = family, biases, first
                first += product.shape[-1]

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if node not in members:
            return None
        family, biases, first = members[node]
        weights = ops.concat([product.inputs[0] for product in family])
        merged = ops.mul_mat(weights, new[family[0].inputs[1]])
        merged = merged + ops.concat(biases) if biases else merged
        return merged[..., first : first + node.shape[-1]]

    return rewrite(graph, rule)


def _bias(product: Tensor, users: Users) -> Tensor | None:
    user = sole_user(product, users)
    if user is None or not isinstance(user.op, Add):
        return None
    other = next(x for x in user.inputs if x is not product)
    return other if other.varies is Varies.NEVER and other.shape == product.shape[-1:] else None
