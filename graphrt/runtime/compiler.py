"""The whole way from a graph to a loaded program."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import numpy as np

from graphrt.codegen.driver import generate, sites
from graphrt.errors import GraphError
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.signature import Signature
from graphrt.graph.sources import Source, Stored
from graphrt.graph.tensor import Tensor
from graphrt.ops.lookups import Gather, GetRows
from graphrt.passes.fuse import fuse
from graphrt.passes.pipeline import optimise
from graphrt.passes.precision import resolve_precision
from graphrt.runtime.executable import Executable, Image
from graphrt.runtime.memory import allocate
from graphrt.runtime.program import Program, resolve_threads
from graphrt.runtime.system import around_fork
from graphrt.schedule.plan import plan
from graphrt.simd.targets import Target, choose_target

# A model's programs (embed, classify, ...) find each other's packed weights here.
_FOLDED: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
# Held across a fork too, so that no child inherits LLVM in the middle of a job.
COMPILING = threading.RLock()
around_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


def compile(
    graph: Graph,
    precision: str = "f32",
    *,
    entry: str | None = None,
    threads: int | None = None,
    target: str | None = None,
) -> Program:
    """Compile a graph, or one of its entry points, for this CPU."""
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a Graph, not {type(graph).__name__}")
    machine, threads = choose_target(target), resolve_threads(threads)
    return Program(
        build(graph.select(entry), resolve_precision(precision, machine), machine), threads
    )


def build(graph: Graph, precision: str, target: Target) -> Executable:
    with COMPILING:
        signature = Signature.of(graph)
        graph = optimise(graph, precision, target)
        planned = plan(graph, fuse(graph))
        image = Image(
            generate(planned, signature.lengths, target).object_code(),
            signature,
            len(planned.tensors),
            planned.inputs,
            planned.outputs,
            {
                site: _describe(node)
                for site, node in enumerate(sites(planned))
                if isinstance(node.op, GetRows | Gather)
            },
        )
        arrays = _fold([planned.tensors[slot] for slot in planned.shared])
        return Executable(image, dict(zip(planned.shared, arrays, strict=True)), target)


def _describe(lookup: Tensor) -> str:
    table = lookup.inputs[0]
    while table.inputs:
        table = table.inputs[0]
    return lookup.op.name + (f" of {table.op.label!r}" if isinstance(table.op, Source) else "")


def _fold(tensors: Sequence[Tensor]) -> list[Array]:
    """The numbers of shared tensors. Those that no pass has touched are used where they lie."""
    arrays = {x: x.op.array if isinstance(x.op, Stored) else _FOLDED.get(x.key) for x in tensors}
    for tensor, value in compute([x for x, array in arrays.items() if array is None], {}, {}):
        array = allocate(value.nbytes).data.view(value.dtype).reshape(value.shape)
        np.copyto(array, value)
        arrays[tensor] = _FOLDED[tensor.key] = array
    return [array for array in arrays.values() if array is not None]
