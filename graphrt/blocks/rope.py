"""Rotary positions as a config describes them, with its scaling to longer texts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphrt import ops
from graphrt.blocks.checkpoint import Config
from graphrt.blocks.positions import frequencies_of, turned
from graphrt.graph.op import Array
from graphrt.graph.origin import located
from graphrt.graph.tensor import Tensor

_UNSCALED = ("default", "dynamic")  # The second scales only past max_position_embeddings.
_SCALED = ("linear", "llama3", "yarn")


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
    stretch, kind = rope_settings(cfg)
    base = stretch.get("rope_theta", cfg.get("rope_theta", 10000.0))
    frequencies = frequencies_of(depth, base)
    factor, amplitude = 1.0 if kind in _UNSCALED else stretch.factor, 1.0
    slowed: Array | float = 1.0  # The share of each frequency that is divided by the factor.
    if kind == "llama3":
        turns = _trained_length(cfg, stretch) * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [stretch.low_freq_factor, stretch.high_freq_factor], [1, 0])
    elif kind == "yarn":
        slowed, amplitude = _yarn(cfg, stretch, base, depth)
    speeds = ops.cont(frequencies * (1 - slowed + slowed / factor))
    angles = positions[:, None, None] * (speeds if slowing is None else speeds / slowing)
    cos, sin = ops.cos(angles) * amplitude, ops.sin(angles) * amplitude
    return lambda x: turned(x, cos, sin, interleaved)


def yarn_sharpening(cfg: Config) -> float:
    """What DeepSeek multiplies attention's scores by, so that long texts do not flatten them."""
    stretch, kind = rope_settings(cfg)
    strength = stretch.get("mscale_all_dim", 0.0) if kind != "default" else 0
    return _magnitude(stretch.factor, strength) ** 2 if strength else 1.0


def rotary_base(cfg: Config, default: float, layer_type: str | None = None) -> float:
    """For `rotary`, and perhaps for one type of layer. Scaled angles are refused."""
    settings, _ = rope_settings(cfg, layer_type, _UNSCALED)
    return settings.get("rope_theta", default if layer_type else cfg.get("rope_theta", default))


def scaled_length(cfg: Config, declared: int) -> int:
    """The longest text that the scaling is meant for. Configs often declare the unscaled length."""
    stretch, kind = rope_settings(cfg)
    if kind not in ("linear", "yarn"):
        return declared
    trained = declared if kind == "linear" else _trained_length(cfg, stretch)
    return max(declared, int(trained * stretch.factor))


def rope_settings(
    cfg: Config, layer_type: str | None = None, kinds: tuple[str, ...] = _UNSCALED + _SCALED
) -> tuple[Config, str]:
    """With the kind of scaling. As in transformers, the older `rope_scaling` has the last word."""
    older, newer = cfg.section("rope_scaling").settings, cfg.section("rope_parameters").settings
    if layer_type:
        settings = replace(older, values=newer.section(layer_type).values | older.values)
    else:
        settings = older if older.values else newer
    for key, value in settings.values.items():
        if isinstance(value, dict):
            raise settings.refusal(key, "the same rotary positions in every layer")
    for section in (cfg, stretch := Config(settings)):
        section.require("partial_rotary_factor", 1.0)
    key = "rope_type" if "rope_type" in stretch else "type"
    return stretch, settings.choice(key, kinds, "default")


def _trained_length(cfg: Config, stretch: Config) -> int:
    key = "original_max_position_embeddings"
    return cfg.get(key, 0) or stretch.get(key, 0) or int(cfg.max_position_embeddings)


def _yarn(cfg: Config, stretch: Config, base: float, depth: int) -> tuple[Array, float]:
    """Peng et al., 2023: pairs that turn often in the original length are left as they are."""
    length = _trained_length(cfg, stretch)
    low, high = (
        depth * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (stretch.get("beta_fast", 0.0) or 32, stretch.get("beta_slow", 0.0) or 1)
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
