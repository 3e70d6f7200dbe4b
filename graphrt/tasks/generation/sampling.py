"""From logits to the next token, by transformers' rules and in its order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from graphrt.errors import InputError
from graphrt.formats.generation import GenerationSettings
from graphrt.graph.op import Array


class Sampler:
    def __init__(self, usual: GenerationSettings, temperature: Any, top_p: Any, seed: Any) -> None:
        if temperature is None:
            temperature = usual.temperature if usual.do_sample or top_p is not None else 0
        top_p = usual.top_p if top_p is None else top_p
        if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
            raise InputError(f"temperature must be a number of at least 0, not {temperature!r}")
        if not (isinstance(top_p, Real) and 0 <= float(top_p) <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        if not isinstance(seed, Integral | None):
            raise InputError(f"seed must be a whole number, not {seed!r}")
        self._temperature, self._top_p, self._usual = float(temperature), float(top_p), usual
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    @property
    def is_greedy(self) -> bool:
        return self._temperature < 1e-20

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        if (penalty := self._usual.repetition_penalty) != 1:
            penalise(logits, earlier, penalty)
        if self.is_greedy:
            return int(logits.argmax())
        weights = np.exp((logits - logits.max()) * (1 / self._temperature))
        tokens = np.arange(len(weights))
        if 0 < self._usual.top_k < len(weights):
            tokens = np.sort(np.argpartition(weights, -self._usual.top_k)[-self._usual.top_k :])
        if self._top_p < 1:
            tokens = _nucleus(weights, tokens, self._top_p)
        for name, keep in CUTS.items():
            if name in self._usual.others:
                tokens = tokens[weights[tokens] > 0]
                shares = weights[tokens] / weights[tokens].sum(dtype=np.float64)
                tokens = tokens[keep(shares, self._usual.others[name])]
        totals = np.cumsum(weights[tokens], dtype=np.float64)
        return int(
            tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")]
        )


def penalise(logits: Array, tokens: Sequence[int], penalty: float) -> None:
    seen = logits[tokens]
    logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _nucleus(weights: Array, tokens: Array, share: float) -> Array:
    """The fewest of the likeliest tokens that hold this share of the probability."""
    total = weights[tokens].sum(dtype=np.float64)
    # All that are less likely than this hold too little together, so they need no sorting.
    tokens = tokens[weights[tokens] >= min((1 - share) * total / len(tokens), 1)]
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[
        : np.searchsorted(np.cumsum(weights[tokens], dtype=np.float64), share * total) + 1
    ]


def _entropy(shares: Array) -> float:
    return float(-(shares * np.log(shares)).sum())


def _at_least(shares: Array, floor: float) -> Array:
    return shares >= min(floor, shares.max())


def _typical(shares: Array, mass: float) -> Array:
    """Those whose information is nearest to what is expected (Meister et al., 2022)."""
    distances = np.abs(np.log(shares) + _entropy(shares))
    order = np.argsort(distances)
    last = min(int(np.searchsorted(np.cumsum(shares[order]), mass)), len(order) - 1)
    return np.asarray(distances <= distances[order[last]])


# Which tokens each setting keeps, given the probabilities of those that are left.
CUTS: dict[str, Callable[[Array, float], Array]] = {
    "min_p": lambda shares, x: _at_least(shares, x * shares.max()),
    "typical_p": _typical,
    "epsilon_cutoff": _at_least,
    "eta_cutoff": lambda shares, x: _at_least(shares, min(x, x**0.5 / math.exp(_entropy(shares)))),
}
