"""Dropout, and its usual places. They are found by the graph's shape, so builders say nothing."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.op import Varies
from graphrt.graph.sizes import Size
from graphrt.graph.sources import Stored, constant
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.arithmetic import Add, Sub
from graphrt.ops.products import MulMat, Product
from graphrt.ops.training import Noise
from graphrt.passes.rewrite import Rebuilt, rewrite


class Site(NamedTuple):
    """One mask. It is on a tensor, or only on these uses of equal tensors as products' rows."""

    tensor: Tensor
    products: tuple[Tensor, ...] = ()


def add_dropout(
    graph: Graph, rates: Mapping[Site, float], seed: Tensor, shared_seed: Tensor
) -> Graph:
    """`seed` is each sequence's own. `shared_seed` is for tensors that all sequences share."""
    sites = sorted((site for site in rates if rates[site]), key=lambda site: site.tensor.serial)
    numbers = {site: number for number, site in enumerate(sites)}
    on_rows = {product: site for site in sites for product in site.products}

    def dropped(x: Tensor, site: Site | None) -> Tensor:
        if site not in numbers:
            return x
        number = constant("site", numbers[site])()  # As data, so that layers share their kernels.
        noise = Noise(x.shape)(seed if _is_per_sequence(x) else shared_seed, number)
        kept = noise >= round(rates[site] * 2**32) - 2**31
        return ops.where(kept, x * (1 / (1 - rates[site])), 0.0)

    def rule(node: Tensor, new: Rebuilt) -> Tensor | None:
        if Site(node) not in numbers and node not in on_rows:
            return None
        inputs = [new[operand] for operand in node.inputs]
        if node in on_rows:
            inputs[1] = dropped(inputs[1], on_rows[node])
        return dropped(Tensor(node.op, inputs) if inputs else node, Site(node))

    return rewrite(graph, rule)


def embeddings(graph: Graph) -> list[Site]:
    """The tensor of that name, or else what the first residual branch reads."""
    named = [node for node in graph.nodes() if "embeddings" in node.names]
    return [*map(Site, named or [fork for fork, _ in itertools.islice(_residuals(graph), 1)])]


def branches(graph: Graph) -> list[Site]:
    """Each residual branch, as it joins the stream."""
    return [Site(branch) for _, branch in _residuals(graph)]


def attention_weights(graph: Graph) -> list[Site]:
    """Computed matrices, from tokens to tokens, by which a product mixes values."""
    products = (node for node in graph.nodes() if isinstance(node.op, MulMat))
    weights = (x for node in products for x in node.inputs if _is_token_by_token(x))
    return [Site(x) for x in weights if any(isinstance(y.op, Product) for y in _since_products(x))]


def classifier_inputs(logits: Tensor) -> list[Site]:
    """The rows of the last products before the logits."""
    last = sorted(_since_products(logits), key=lambda node: node.serial)
    products = (node for node in last if isinstance(node.op, MulMat))
    return [_rows_of(node) for node in products if _is_per_sequence(node.inputs[1])]


def layer_inputs(graph: Graph, layers: Iterable[str]) -> list[Site]:
    """The rows of the linear layers whose names end so."""
    return [_rows_of(product) for product, _ in _layers(graph, layers)]


def layer_outputs(graph: Graph, layers: Iterable[str]) -> list[Site]:
    """The results of the linear layers whose names end so, after any bias."""
    biased = {
        node.inputs[0]: node
        for node in graph.nodes()
        if isinstance(node.op, Add) and not _is_per_sequence(node.inputs[1])
    }
    return [Site(biased.get(product, product)) for product, _ in _layers(graph, layers)]


def shared_inputs(graph: Graph, layers: Iterable[str]) -> list[Site]:
    """Tables of weights that such layers take as rows. Sibling layers see the same mask."""
    siblings = defaultdict[str, list[Tensor]](list)
    for product, name in _layers(graph, layers):
        if not _is_per_sequence(product):
            siblings[name.rpartition(".")[0]].append(product)
    return [_rows_of(*products) for products in siblings.values()]


def _residuals(graph: Graph) -> Iterator[tuple[Tensor, Tensor]]:
    """Where each branch leaves the stream, and the branch as it is added back.

    Both terms of the sum come from one tensor: the stream through no product, and the branch only
    through products. So either may be scaled, gated or normalised, and branches may be parallel.
    """
    for node in graph.nodes():
        sums = isinstance(node.op, Add | Sub) and all(map(_is_per_sequence, node.inputs))
        if sums and not _is_token_by_token(node):
            for stream, branch in itertools.permutations(node.inputs):
                carried = _since_products(stream) - _since_products(branch)
                if forks := [x for x in ancestry([branch]) if x in carried and x.type == node.type]:
                    yield forks[-1], branch


def _since_products(tensor: Tensor) -> set[Tensor]:
    """The tensor and what it is made from in each sequence, as far back as the nearest products."""
    found, pending = set(), [tensor]
    while pending:
        if (node := pending.pop()) not in found and _is_per_sequence(node):
            found.add(node)
            pending += () if isinstance(node.op, Product) else node.inputs
    return found


def _layers(graph: Graph, endings: Iterable[str]) -> Iterator[tuple[Tensor, str]]:
    """Each product whose weights have such a name, and that name."""
    wanted = tuple(f".{ending}.weight" for ending in endings)
    for node in graph.nodes():
        if isinstance(node.op, MulMat) and not _is_per_sequence(node.inputs[0]):
            for x in ancestry(node.inputs[:1]):
                if isinstance(x.op, Stored) and f".{x.op.label}".endswith(wanted):
                    yield node, x.op.label.removesuffix(".weight")


def _rows_of(*products: Tensor) -> Site:
    return Site(products[0].inputs[1], products)


def _is_per_sequence(x: Tensor) -> bool:
    return x.varies is Varies.BY_SEQUENCE


def _is_token_by_token(x: Tensor) -> bool:
    return sum(isinstance(size, Size) for size in x.shape) > 1
