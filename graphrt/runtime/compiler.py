"""The whole way from a graph to object code and its arrays. A warm start never imports this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt import ops
from graphrt.codegen.driver import generate, sites
from graphrt.errors import InputError
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import product
from graphrt.graph.sources import Source, Stored
from graphrt.graph.tensor import Tensor
from graphrt.ops.lookups import Gather, GetRows
from graphrt.passes.fuse import fuse, separate_outputs
from graphrt.passes.pipeline import simplify, specialise
from graphrt.passes.precision import Moments, suits_int8
from graphrt.runtime.executable import Executable, Image
from graphrt.runtime.memory import allocate
from graphrt.runtime.program import Program
from graphrt.schedule.plan import Plan, plan
from graphrt.simd.targets import Target

Samples = Sequence[Mapping[str, Any]]


def make_plan(
    graph: Graph, precision: str, target: Target, moments: Mapping[str, Moments] = {}
) -> Plan:
    graph = specialise(simplify(graph), precision, target, moments)
    return plan(
        graph,
        fuse(
            graph,
            attention="f32" if precision == "f32" else "i16",
        ),
    )


def make_image(
    planned: Plan, signature: Signature, target: Target, arrays: dict[str, Array]
) -> Image:
    """Generate code, and add the shared tensors that it reads to `arrays`, by key."""
    shared = {slot: planned.tensors[slot] for slot in planned.shared}
    missing = [x for x in shared.values() if x.key not in arrays]
    for tensor, value in compute(missing, {}, {}):
        # What no pass has touched is read where it lies.
        arrays[tensor.key] = value if isinstance(tensor.op, Stored) else _aligned(value)
    lookups = {n: x for n, x in enumerate(sites(planned)) if isinstance(x.op, GetRows | Gather)}
    return Image(
        code=generate(planned, signature.lengths, target).object_code(),
        slots=len(planned.tensors),
        inputs=planned.inputs,
        outputs=planned.outputs,
        shared={slot: tensor.key for slot, tensor in shared.items()},
        sites={site: _describe(lookup) for site, lookup in lookups.items()},
    )


def measure_moments(
    graph: Graph, samples: Samples, target: Target, threads: int
) -> dict[str, Moments]:
    """Run the samples once in f32, on the weights as they lie, and watch each product's rows."""
    graph = simplify(graph)
    watched = {node.inputs[1].key: node.inputs[1] for node in graph.nodes() if suits_int8(node)}
    if not watched or not samples:
        return {}
    outputs = {}
    for key, x in watched.items():
        rows = range(x.ndim - 1)
        outputs[f"{key} 0"] = ops.cont(product(x.shape[:-1]))
        outputs[f"{key} 1"], outputs[f"{key} 2"] = ops.sum(x, rows), ops.sum(x * x, rows)
    probe, arrays = separate_outputs(graph.with_outputs(outputs)), dict[str, Array]()
    signature = Signature.of(probe)
    image = make_image(plan(probe, fuse(probe)), signature, target, arrays)
    results = Program(Executable(image, signature, arrays, target), threads).run_batch(samples)

    moments = {}
    for key in watched:
        count, total, squares = (
            np.sum([result[f"{key} {power}"] for result in results], axis=0, dtype=np.float64)
            for power in range(3)
        )
        if not (count and np.isfinite(squares).all()):
            raise InputError("int8's sample run gave NaN or infinity; the weights may be damaged")
        moments[key] = Moments(total / count, np.maximum(squares / count - (total / count) ** 2, 0))
    return moments


def _aligned(value: Array) -> Array:
    array = allocate(value.nbytes).data.view(value.dtype).reshape(value.shape)
    np.copyto(array, value)
    return array


def _describe(lookup: Tensor) -> str:
    table = lookup.inputs[0]
    while table.inputs:
        table = table.inputs[0]
    return lookup.op.name + (f" of {table.op.label!r}" if isinstance(table.op, Source) else "")
