"""Short runs that tell which weights matter most, and how far a converted model strays."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from graphrt import ops
from graphrt.errors import ModelError
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.graph.tensor import Tensor
from graphrt.runtime.compiler import in_place, run_accepted
from graphrt.runtime.loader import LOADING
from graphrt.shipping.types import matrices_of
from graphrt.tasks.blueprint import Blueprint
from graphrt.tasks.model import Model
from graphrt.tasks.runner import Inputs
from graphrt.tasks.samples import HELD_OUT_TEXTS

Results = list[dict[str, Array]]
_RELEASE_SECONDS = 0.05
# Of the average. A channel that is quiet in a short sample may not stay so.
_LEAST_IMPORTANCE = 0.1


@dataclass(frozen=True)
class Loss:
    """Against the source, both in f32, on built-in texts that the quantiser has not seen."""

    texts: int
    mean_error: float  # 1 - cosine of the embeddings, or of a decoder's next logits.
    worst_error: float
    score_change: float | None  # The largest, for a model that does more than embed.


def column_importance(model: Model) -> dict[Tensor, Array]:
    """For each matrix, the mean square of what each of its columns is multiplied by."""
    outputs, names = {}, defaultdict(list)
    for node in model.graph.nodes():
        for w in matrices_of(node) if node.varies else ():
            x = node.inputs[1]
            names[w].append(x.key)
            if x.key not in outputs:
                outputs[x.key] = ops.sum(x * x, axis=range(x.ndim - 1))
    if not outputs:
        return {}
    seen = _run(model, model.blueprint, model.graph.with_outputs(outputs), model.samples())
    importance = {}
    for w, keys in names.items() if seen else ():
        power = np.sum([each[key] for each in seen for key in keys], axis=0)
        if np.isfinite(power).all() and power.any():
            importance[w] = power / power.mean() + np.float32(_LEAST_IMPORTANCE)
    return importance


def results(model: Model, blueprint: Blueprint) -> Results:
    """What the model gives, or a conversion of it."""
    graph = blueprint.graph
    if model.task == "generate":
        logits = graph.outputs["next"]
        outputs = {"embedding": logits - ops.mean(logits), "next": ops.soft_max(logits)}
    else:
        outputs = {name: graph.outputs[name] for name in ("embedding", *graph.entries[model.task])}
    found = _run(model, blueprint, graph.with_outputs(outputs), model.samples(HELD_OUT_TEXTS))
    if not all(np.isfinite(x).all() for each in found for x in each.values()):
        raise ModelError(
            f"{model.blueprint.name} gives NaN or infinity, as it is or once converted; "
            "`graphrt check` shows where"
        )
    return found


def loss(wanted: Results, found: Results) -> Loss:
    errors, changes = [], []
    for a, b in zip(wanted, found, strict=True):
        x, y = (each["embedding"].astype(np.float64) for each in (a, b))
        x, y = (each / (np.linalg.norm(each) or 1) for each in (x, y))
        errors.append(float(np.square(x - y).sum() / 2))  # 1 - cosine, with no cancellation.
        changes += [float(abs(a[name] - b[name]).max()) for name in a if name != "embedding"]
    mean = sum(errors) / max(len(errors), 1)
    return Loss(len(errors), mean, max(errors, default=0.0), max(changes, default=None))


def _run(model: Model, blueprint: Blueprint, graph: Graph, samples: list[Inputs]) -> Results:
    with LOADING:
        model.loader.foreign_code(graph)
        program = in_place(graph, model.target, model.threads)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_accepted, program, samples)
        while wait([running], _RELEASE_SECONDS).not_done:  # Or all the model would be resident.
            blueprint.release()
    blueprint.release()
    return running.result()
