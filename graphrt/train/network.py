"""A builder's graph with losses on it, compiled into programs that learn and that only score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphrt import ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import ModelError
from graphrt.formats.mapped import Stored
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import compute
from graphrt.graph.op import Array
from graphrt.graph.origin import blaming
from graphrt.graph.sizes import fixed
from graphrt.graph.sources import Parameter
from graphrt.graph.tensor import Tensor, ancestry, substituted
from graphrt.models.builder import Architecture, Tokens
from graphrt.ops.numbers import ARRAY_LABEL
from graphrt.ops.stored import leaves
from graphrt.passes.differentiate import gradient_terms, total
from graphrt.passes.dropout import add_dropout
from graphrt.passes.precision import resolve_precision, round_changing_weights
from graphrt.passes.prune import prune_rows
from graphrt.passes.simplify import tidy
from graphrt.runtime.chunks import chunks
from graphrt.runtime.executable import Executable
from graphrt.runtime.loader import Loader
from graphrt.runtime.memory import Block
from graphrt.runtime.pool import Crew
from graphrt.tasks.classification import LOGITS
from graphrt.tasks.heads import check_rows
from graphrt.train.dropout import dropout_rates
from graphrt.train.fresh import Fresh
from graphrt.train.optimiser import AdamW
from graphrt.train.options import Options

# "ids" and "segments"; for each task, its targets under its name; and any "masks".
Example = Mapping[str, Sequence[int]]
_TOKENS_PER_RUN = 576  # A batch goes through in parts, so memory does not grow with its size.


class Score(NamedTuple):
    loss: float
    accuracy: float


class Network:
    def __init__(
        self,
        cfg: Config,
        architecture: Architecture,
        tensors: Mapping[str, Stored],
        tasks: Sequence[str],
        options: Options,
        threads: int | None,
    ) -> None:
        if architecture.decodes:
            raise ModelError(f"{cfg.model_type} is a decoder, and only encoders can be trained")
        self.tasks, self._options = tasks, options
        self._loader, graph = Loader.of("f32", threads), Graph()
        fresh = Fresh(cfg, architecture, options.seed, whole=not tensors)
        w = Weights(tensors, fresh)
        text = Tokens(graph.input("ids", ["n"], "i32"), graph.input("segments", ["n"], "i32"))
        with blaming("the builder"):
            hidden = check_rows(architecture(cfg, w, text), "a builder", "n")
            if tensors and fresh.made:
                raise ModelError(f"the checkpoint has no tensor {fresh.made[0].op.label}")  # type: ignore[attr-defined]
            logits = {
                task: architecture.heads[task](cfg, w, _rows(graph, hidden, task)) for task in tasks
            }
        self.positions, self.classes = text.max_length, dict[str, int]()
        for task, rows in logits.items():
            check_rows(rows, "a head", "m" if task == "fill_mask" else 1)
            self.classes[task] = fixed(rows.shape[1])
            if len(tasks) == 1:
                rows.named(LOGITS)
            graph.output(task, _scores(graph, task, rows))

        found = {x: stored.label for x, (stored, _) in leaves(graph).items() if x.dtype == "f32"}
        labels = {x: label for x, label in found.items() if label != ARRAY_LABEL}
        shapes = {label: tuple(map(fixed, x.shape)) for x, label in labels.items()}
        self.optimiser = AdamW(shapes, options, self._loader)
        for x, values in compute(labels, {}, {}):
            self.weights[labels[x]][...] = values
        # The names of the tensors that the encoder reads, and that each task does.
        self.parts = {
            name: {labels[x] for x in ancestry([end]) if x in labels}
            for name, end in {"encoder": hidden, **logits}.items()
        }
        parameters = {
            x: Parameter(label, self.weights[label], "f32")() for x, label in labels.items()
        }
        outputs = substituted([*graph.outputs.values()], parameters)
        self._graph = graph.with_outputs(dict(zip(tasks, outputs, strict=True)))
        graph = self._graph.with_outputs(self._graph.outputs)
        rates = dropout_rates(graph, cfg, architecture, options.dropout)
        self._shared_seed = np.zeros((), np.int32)
        seeds = graph.input("seed", (), "i32"), Parameter("seed", self._shared_seed, "i32")()
        self.with_dropout = add_dropout(graph, rates, *seeds)

    @property
    def weights(self) -> dict[str, Array]:
        return self.optimiser.weights

    def learn(
        self, batch: Sequence[Example], seeds: Sequence[int], rate: float
    ) -> tuple[dict[str, Score], float]:
        """One step, with a seed for each example's dropout. Also gives the gradient's length."""
        program, totals = self._learning
        self._shared_seed[...] = seeds[0]
        shares = {
            f"{task}.share": [1 / sum(len(each[task]) for each in batch)] for task in self.tasks
        }
        inputs = [
            {**each, **shares, "seed": [seed]} for each, seed in zip(batch, seeds, strict=True)
        ]
        return self._run(program, inputs, totals), self.optimiser.step(rate)

    def score(self, examples: Sequence[Example]) -> dict[str, Score]:
        return self._run(self._scoring, examples, {})

    def compile(self) -> None:
        _ = self._learning

    @cached_property
    def _scoring(self) -> Executable:
        return self._loader.load(self._graph)

    @cached_property
    def _learning(self) -> tuple[Executable, dict[str, list[Block]]]:
        graph = prune_rows(tidy(self.with_dropout))
        loss = sum(
            (_loss(graph.outputs[task]) * graph.input(f"{task}.share", ()) for task in self.tasks),
            ops.cont(0.0),
        )
        parameters = [x for x in graph.nodes() if isinstance(x.op, Parameter) and x.dtype == "f32"]
        totals = {}
        for number, (x, term) in enumerate(gradient_terms(loss, parameters)):
            assert isinstance(x.op, Parameter)
            graph.outputs[name := f"{x.op.label} {number}"] = total(term, number)
            totals[name] = [Block.of(self.optimiser.gradients[x.op.label])]
        if resolve_precision(self._options.precision, self._loader.target) == "int16":
            graph = round_changing_weights(graph)
        return self._loader.load(graph), totals

    def _run(
        self,
        program: Executable,
        batch: Sequence[Mapping[str, Sequence[float]]],
        totals: dict[str, list[Block]],
    ) -> dict[str, Score]:
        sums = {task: np.zeros(2) for task in self.tasks}
        for part in chunks([len(each["ids"]) for each in batch], _TOKENS_PER_RUN):
            lengths, inputs = program.gather(batch[part.start : part.stop])
            scores = program.run(lengths, inputs, Crew(self._loader.threads), part, totals)
            for task, rows in scores.items():
                sums[task] += rows.reshape(-1, 2).sum(axis=0, dtype=np.float64)
        counts = {task: sum(len(each[task]) for each in batch) for task in self.tasks}
        return {task: Score(*(sums[task] / counts[task]).tolist()) for task in self.tasks}


def _rows(graph: Graph, hidden: Tensor, task: str) -> Tensor:
    """Logits are worked out only where there are masks."""
    return hidden[graph.input("masks", ["m"], "i32")] if task == "fill_mask" else hidden


def _scores(graph: Graph, task: str, logits: Tensor) -> Tensor:
    """[rows, 2]: the cross-entropy, and whether the target is the likeliest."""
    logs = ops.log_soft_max(logits)
    chosen = ops.gather(logs, graph.input(task, logits.shape[:1], "i32")[:, None])
    return ops.concat([-chosen, chosen == ops.max(logs, axis=-1, keepdims=True)], axis=-1)


def _loss(scores: Tensor) -> Tensor:
    return ops.sum(scores.inputs[0])
