"""The whole way from a graph to object code and its arrays. A warm start never imports this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt import ops
from graphrt.codegen.driver import generate, sites
from graphrt.errors import InputError, NoMemoryError
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.signature import Signature
from graphrt.graph.sizes import product
from graphrt.graph.sources import Source, Stored
from graphrt.graph.tensor import Tensor, ancestry
from graphrt.ops.encoded import Decode
from graphrt.ops.lookups import Gather, GetRows
from graphrt.ops.products import has_many_rows, is_routed
from graphrt.passes.encoded import has_constant_weights, keep_encoded
from graphrt.passes.fuse import fuse, separate_outputs
from graphrt.passes.groups import is_free
from graphrt.passes.pipeline import GENERAL, all_passes, apply
from graphrt.passes.precision import Calibration
from graphrt.passes.prune import prune_rows
from graphrt.passes.simplify import tidy
from graphrt.runtime.executable import Executable, Image
from graphrt.runtime.memory import allocate, claiming
from graphrt.runtime.program import Program
from graphrt.schedule.plan import Plan, footprint, plan
from graphrt.schedule.verify import verify
from graphrt.simd.targets import Target

Samples = Sequence[Mapping[str, Any]]


def make_plan(
    graph: Graph, precision: str, target: Target, calibrations: Mapping[str, Calibration] = {}
) -> Plan:
    return schedule(apply(all_passes(precision, target, calibrations), graph), precision, target)


def schedule(graph: Graph, precision: str, target: Target) -> Plan:
    """The plan of a graph that has been through all the passes."""
    attention = "i16" if precision != "f32" and "i16" in target.dots else "f32"
    return plan(graph, fuse(graph, attention))


def make_image(
    planned: Plan, signature: Signature, target: Target, arrays: dict[str, Array]
) -> Image:
    """Generate code, and add the shared tensors that it reads to `arrays`, by key."""
    module, scratch = generate(planned, signature.lengths, target)
    contract = verify(planned, signature, scratch)
    shared = {slot: planned.tensors[slot] for slot in planned.shared}
    _fold([x for x in shared.values() if x.key not in arrays], arrays)
    lookups = {
        n: x
        for n, x in enumerate(sites(planned))
        if isinstance(x.op, GetRows | Gather) or is_routed(x)
    }
    return Image(
        code=module.object_code(),
        slots=len(planned.tensors),
        inputs=planned.inputs,
        outputs=planned.outputs,
        shared={slot: tensor.key for slot, tensor in shared.items()},
        separable=planned.separable,
        sites={site: _describe(lookup) for site, lookup in lookups.items()},
        contract=contract,
    )


def _fold(tensors: list[Tensor], arrays: dict[str, Array]) -> None:
    """Work out what depends on constants alone."""
    sizes = {x: footprint(x)[0] for x in ancestry(tensors) if not isinstance(x.op, Stored)}
    with claiming(sum(sizes.get(x, 0) for x in tensors) + max(sizes.values(), default=0)):
        for tensor, value in compute(tensors, {}, {}):
            # What no pass has touched is read where it lies.
            arrays[tensor.key] = value if isinstance(tensor.op, Stored) else _aligned(value)


def in_place(graph: Graph, target: Target, threads: int) -> Program:
    """An f32 program for a run or two. It packs nothing, and reads the weights where they lie."""
    graph = separate_outputs(keep_encoded(prune_rows(tidy(graph)), "f32", target))
    signature, arrays = Signature.of(graph), dict[str, Array]()
    image = make_image(plan(graph, fuse(graph)), signature, target, arrays)
    return Program(Executable(image, signature, arrays), threads)


def run_accepted(program: Program, samples: Samples) -> list[dict[str, Array]]:
    """The outputs for those samples that the graph does not refuse, for a length or an index."""
    program.state.clear()
    try:
        return program.run_batch(samples)
    except NoMemoryError:  # It is no fault of a sample, and the cache would keep the worse result.
        raise
    except InputError:
        if len(samples) == 1:
            return []
    return [result for sample in samples for result in run_accepted(program, [sample])]


def calibrate(
    graph: Graph, samples: Samples, target: Target, threads: int
) -> dict[str, Calibration]:
    """Run the samples once in f32, on the weights as they lie, and watch each product's rows."""
    if not samples:
        return {}
    graph = apply(GENERAL, graph)
    dense = [x.inputs for x in graph.nodes() if has_constant_weights(x)]
    uses = [(w.key, x) for w, x in dense if has_many_rows(x)]
    watched = {x.key: x for _, x in uses}
    if not watched:
        return {}
    outputs = {}
    for key, x in watched.items():
        axes = range(x.ndim - 1)
        count = ops.broadcast_to(ops.cont(product(x.shape[:-1])), x.shape[-1:])
        facts = [count, ops.sum(x, axes), ops.min(x, axes), ops.max(x, axes)]
        outputs[key] = ops.concat([fact[None] for fact in facts])
    probe = graph.with_outputs(outputs)
    signature = Signature.of(probe)
    samples = [sample for sample in samples if not signature.unmet(signature.bind(sample)[1])]
    if not samples or not (results := run_accepted(in_place(probe, target, threads), samples)):
        return {}

    calibrations = {}
    for key in dict(uses):  # Layers that share weights share a calibration, and so one packed copy.
        seen = [result[x.key] for w, x in uses if w == key for result in results]
        counts, totals, lows, highs = np.stack(seen, axis=1)
        if np.isfinite(totals).all():  # If not, the run itself will give NaN, and say so.
            mean = totals.sum(axis=0) / counts.sum(axis=0)
            calibrations[key] = Calibration(mean, np.maximum(highs - mean, mean - lows).max(axis=0))
    return calibrations


def _aligned(value: Array) -> Array:
    array = allocate(value.nbytes).data.view(value.dtype).reshape(value.shape)
    np.copyto(array, value)
    return array


def _describe(lookup: Tensor) -> str:
    table = lookup.inputs[0]
    while table.inputs and (is_free(table) or isinstance(table.op, Decode)):  # The same numbers.
        table = table.inputs[0]
    name = repr(table.op.label) if isinstance(table.op, Source) else lookup.inputs[0].type
    return f"{lookup.op.name} of {name}"
