"""Compiled against interpreted, and the first node at which they part.

A second program keeps every node's value. The interpreter then redoes each node from the compiled
values of its inputs, so the error found there is that node's own, however much came before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.origin import source_line
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import Size
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.graph.text import line
from graphrt.ops.products import Product
from graphrt.passes.groups import is_free
from graphrt.runtime.loader import Loader
from graphrt.runtime.program import Program

Batch = Sequence[Mapping[str, Any]]
# By precision: for one product, and for all that builds up on the way to an output.
_OWN = {"f32": 1e-4, "int16": 5e-3, "int8": 0.15}
_BUILT_UP = {"f32": 1e-3, "int16": 3e-2, "int8": 0.5}


class Drift(NamedTuple):
    node: Tensor
    error: float
    tolerance: float
    item: int  # Of the batch.
    nan: bool  # Whether it holds NaN, even where the interpreter does too.

    @property
    def excess(self) -> float:
        return self.error / self.tolerance


@dataclass(frozen=True)
class Check:
    graph: Graph
    outputs: dict[str, Drift]
    first: Drift | None  # The first node that is past its tolerance.
    worst: Drift | None  # The node that is nearest to it, or furthest past.
    nodes: int

    @property
    def passed(self) -> bool:
        return self.first is None

    def __repr__(self) -> str:
        lines = [f"output {name!r}: {_figures(drift)}" for name, drift in self.outputs.items()]
        which, verdict = "the worst", "compiled and interpreted agree"
        if self.first and self.first.excess > 1:
            which, verdict = "the first to drift", "compiled and interpreted differ"
        elif self.first:
            which, verdict = "the first with NaN", "compiled and interpreted both give NaN"
        if drift := self.first or self.worst:
            lines += [
                f"{which} of {self.nodes} nodes: {_figures(drift)}",
                f"  {line(drift.node, self.graph.numbers(), origins=False)}",
                f"  {drift.node.origin}  {source_line(drift.node.origin)}",
            ]
        return "\n".join([*lines, verdict])


def _figures(drift: Drift) -> str:
    figures = f"error {drift.error:.1e} on item {drift.item}, tolerance {drift.tolerance:g}"
    return figures + ", NaN" * drift.nan


def check(graph: Graph, loader: Loader, batch: Batch, tolerance: float | None) -> Check:
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise InputError(f"tolerance must be a number above 0, not {tolerance!r}")
    comparer = _Comparer(graph, loader, batch, tolerance)
    nodes = [x for x in graph.nodes() if x.varies and x.inputs and not is_free(x)]
    # Keeping what is n by n would undo the attention kernel, which must be checked too.
    kept = [x for x in nodes if sum(isinstance(dim, Size) for dim in x.shape) < 2]
    at_outputs, own = comparer.built_up(list(graph.outputs.values())), comparer.own(kept)
    first = _first(own)

    # So those have a program of their own: one from each line, and any that lead to a drift.
    squares = sorted(set(nodes) - set(kept), key=lambda x: -x.serial)
    chosen = {*{(x.op.name, x.origin): x for x in squares}.values()}
    if first:
        chosen |= set(ancestry(first.node.inputs, stop=set(kept))) & set(squares)
    needed = set(ancestry(chosen)) & set(kept)
    own = comparer.own([*chosen, *needed]) | own
    first = _first(own)
    if not first and (failed := _first(at_outputs)):
        first = _first(comparer.built_up(kept)) or failed
    if not first and (spoilt := [x for x in at_outputs.values() if x.nan]):
        first = min([x for x in own.values() if x.nan] or spoilt, key=lambda x: x.node.serial)
    outputs = {name: at_outputs[tensor] for name, tensor in graph.outputs.items()}
    worst = max(own.values(), key=lambda drift: drift.excess, default=None)
    return Check(graph, outputs, first, worst, len(own))


def _first(drifts: Mapping[Tensor, Drift]) -> Drift | None:
    past = (drift for drift in drifts.values() if drift.excess > 1)
    return min(past, key=lambda drift: drift.node.serial, default=None)


@dataclass
class _Comparer:
    graph: Graph
    loader: Loader
    batch: Batch
    tolerance: float | None

    def built_up(self, nodes: list[Tensor]) -> dict[Tensor, Drift]:
        limit = self.tolerance or _BUILT_UP[self.loader.precision]
        return self._compare(dict.fromkeys(nodes, limit), afresh=False)

    def own(self, nodes: list[Tensor]) -> dict[Tensor, Drift]:
        kept, rounded = set(nodes), set[Tensor]()
        for x in ancestry(nodes):
            if isinstance(x.op, Product) or rounded & set(x.inputs) - kept:
                rounded.add(x)
        limits = {x: _OWN[self.loader.precision if x in rounded else "f32"] for x in nodes}
        return self._compare({x: self.tolerance or limits[x] for x in nodes}, afresh=True)

    def _compare(self, limits: dict[Tensor, float], afresh: bool) -> dict[Tensor, Drift]:
        """Each node's worst drift over the batch."""
        worst: dict[Tensor, Drift] = {}
        for item, (inputs, compiled) in enumerate(self._run(list(limits))):
            arrays, lengths = Signature.of(self.graph).bind(inputs)
            for x, wanted in compute(limits, arrays, lengths, compiled if afresh else {}):
                nan = bool(np.isnan(compiled[x]).any())
                drift = Drift(x, _error(compiled[x], wanted), limits[x], item, nan)
                worst[x] = max(worst.get(x, drift), drift, key=lambda each: (each.nan, each.error))
        return worst

    def _run(self, nodes: list[Tensor]) -> Iterator[tuple[Mapping[str, Any], dict[Tensor, Array]]]:
        if nodes:
            names = {f"%{x.serial}": x for x in nodes}
            # A loader of its own, so that a model does not keep the probe's packed weights.
            loader = replace(self.loader)
            executable = loader.load(self.graph.with_outputs(names))
            for inputs in self.batch:
                results = Program(executable, loader.threads).run(**inputs)
                yield inputs, {x: results[name] for name, x in names.items()}


def _error(found: Array, wanted: Array) -> float:
    """The worst row's distance, relative to its length or, if that is more, to the usual length."""
    found, wanted = (np.atleast_1d(x).astype(np.float64) for x in (found, wanted))
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    found, wanted = np.where(finite, found, 0), np.where(finite, wanted, 0)
    distances, lengths = (np.linalg.norm(x, axis=-1) for x in (found - wanted, wanted))
    if not distances.any():
        return 0.0
    usual = math.sqrt(np.mean(lengths**2))
    worst = float(np.max(distances / np.maximum(lengths, max(usual, 1e-30))))
    return math.inf if math.isnan(worst) else worst
