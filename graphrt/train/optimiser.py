"""AdamW with clipping, as PyTorch has it. All tensors lie in one array, so it is one kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from graphrt import ops
from graphrt.graph.graph import Graph
from graphrt.graph.op import Array
from graphrt.runtime.loader import Loader
from graphrt.runtime.memory import Block, allocate
from graphrt.runtime.pool import Crew
from graphrt.train.options import Options

_ROW = 256  # Each tensor starts on one, and each has its own decay.
_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_KEPT = ("weights", "means", "squares")
# Averages that only decay would become subnormal, which some CPUs take a hundred times longer over.
_NEGLIGIBLE = 1e-30


class AdamW:
    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], options: Options, loader: Loader
    ) -> None:
        counts = [-(-math.prod(shape) // _ROW) for shape in shapes.values()]
        starts, self._rows = np.cumsum([0, *counts]) * _ROW, sum(counts)
        self._blocks = {name: allocate(4 * _ROW * self._rows) for name in (*_KEPT, "gradients")}

        def views(block: Block) -> dict[str, Array]:
            (flat := block.data.view(np.float32)).fill(0)
            places = zip(shapes.items(), starts, strict=False)
            return {
                name: flat[start:][: math.prod(shape)].reshape(shape)
                for (name, shape), start in places
            }

        self.state = {name: views(self._blocks[name]) for name in _KEPT}
        self.weights, self.gradients = self.state["weights"], views(self._blocks["gradients"])
        self.steps, self._clip, self._threads = 0, options.clip, loader.threads
        # Norms and biases do not decay.
        decays = [options.weight_decay * (len(shape) > 1) for shape in shapes.values()]
        self._decays = np.repeat(decays, counts).astype(np.float32)
        self._measure = loader.load(_measuring(), "optimiser")
        self._update = loader.load(_updating(), "optimiser")

    def step(self, rate: float) -> float:
        """Use the gradients and clear them. Gives their length, and stops if that is not finite."""
        lengths, crew = [{"n": self._rows}], Crew(self._threads)
        resident = {name: [block] for name, block in self._blocks.items()}
        squares = self._measure.run(lengths, {}, crew, [0], resident)["sums"]
        if math.isfinite(length := math.sqrt(squares.sum(dtype=np.float64))):
            self.steps += 1
            first, second = (1 - beta**self.steps for beta in _BETAS)
            clipping = min(self._clip / (length + 1e-6), 1) if self._clip else 1
            numbers = np.array([rate, clipping, rate / first, second**-0.5], np.float32)
            inputs = {"numbers": numbers, "decays": self._decays}
            self._update.run(lengths, inputs, crew, [0], resident)
        return length


def _measuring() -> Graph:
    gradients = (graph := Graph()).input("gradients", ["n", _ROW])
    graph.output("sums", ops.sum(gradients * gradients, axis=-1))
    return graph


def _updating() -> Graph:
    graph = Graph()
    weights, means, squares, gradients = (
        graph.state(name, ["n", _ROW]) for name in (*_KEPT, "gradients")
    )
    numbers, decays = graph.input("numbers", [4]), graph.input("decays", ["n", 1])
    rate, clipping, pace, correction = (numbers[n] for n in range(4))
    terms = (clipped := gradients * clipping), clipped * clipped
    averages = [
        old + (new - old) * (1 - beta)
        for old, new, beta in zip((means, squares), terms, _BETAS, strict=True)
    ]
    mean, square = (ops.where(abs(x) < _NEGLIGIBLE, 0.0, x) for x in averages)
    change = pace * mean / (ops.sqrt(square) * correction + _EPSILON)
    # Each is written over its old value, so the gradients, which the others read, go last.
    new = weights * (1 - rate * decays) - change
    for state, value in ((means, mean), (squares, square), (weights, new), (gradients, new * 0)):
        graph.update(state, value)
    return graph
