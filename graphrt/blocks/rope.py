"""Rotary positions for decoders, stretched to longer texts in the ways that configs ask for."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from graphrt import ops
from graphrt.blocks.checkpoint import Config
from graphrt.blocks.positions import turned
from graphrt.graph.op import Array
from graphrt.graph.origin import located
from graphrt.graph.tensor import Tensor


@located
def rope(
    cfg: Config,
    positions: Tensor,
    depth: int,
    *,
    interleaved: bool = False,
    slowing: Tensor | None = None,
) -> Callable[[Tensor], Tensor]:
    """The function that turns `[n, heads, depth]` by these positions, as the config says.

    It knows `linear`, `llama3` and `yarn` stretching. `slowing` divides the frequencies further.
    """
    stretch, kind = _stretching(cfg)
    base = stretch.get("rope_theta", cfg.get("rope_theta", 10000.0))
    frequencies = base ** -(np.arange(0, depth, 2) / depth)
    factor, amplitude = 1.0 if kind == "default" else stretch.factor, 1.0
    slowed: Array | float = 1.0  # The share of each frequency that is divided by the factor.
    if kind == "llama3":
        turns = stretch.original_max_position_embeddings * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [stretch.low_freq_factor, stretch.high_freq_factor], [1, 0])
    elif kind == "yarn":
        slowed, amplitude = _yarn(cfg, stretch, base, depth)
    speeds = ops.cont(frequencies * (1 - slowed + slowed / factor))
    angles = positions[:, None, None] * (speeds if slowing is None else speeds / slowing)
    cos, sin = ops.cos(angles) * amplitude, ops.sin(angles) * amplitude
    return lambda x: turned(x, cos, sin, interleaved)


def yarn_sharpening(cfg: Config) -> float:
    """What DeepSeek multiplies attention's scores by, so that long texts do not flatten them."""
    stretch, kind = _stretching(cfg)
    strength = stretch.get("mscale_all_dim", 0.0) if kind != "default" else 0
    return _magnitude(stretch.factor, strength) ** 2 if strength else 1.0


def _stretching(cfg: Config) -> tuple[Config, str]:
    stretch = cfg.section("rope_scaling" if "rope_scaling" in cfg else "rope_parameters")
    for section in (cfg, stretch):
        section.require("partial_rotary_factor", 1.0)
    key = "rope_type" if "rope_type" in stretch else "type"
    return stretch, stretch.settings.choice(key, ("default", "linear", "llama3", "yarn"), "default")


def _yarn(cfg: Config, stretch: Config, base: float, depth: int) -> tuple[Array, float]:
    """Peng et al., 2023: pairs that turn often in the original length are left as they are."""
    length = stretch.get("original_max_position_embeddings", 0) or cfg.max_position_embeddings
    low, high = (
        depth * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (stretch.get("beta_fast", 32.0), stretch.get("beta_slow", 1.0))
    )
    if stretch.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, depth - 1)
    slowed = np.clip((np.arange(depth // 2) - low) / (high - low or 0.001), 0, 1)
    own, shared = stretch.get("mscale", 0.0), stretch.get("mscale_all_dim", 0.0)
    own, shared = (own, shared) if own and shared else (1, 0)
    usual = _magnitude(stretch.factor, own) / _magnitude(stretch.factor, shared)
    return slowed, stretch.get("attention_factor", usual)


def _magnitude(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
