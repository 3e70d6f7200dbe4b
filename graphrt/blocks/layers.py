"""Layers with weights, and activations."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphrt import ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import GraphError, sketch
from graphrt.graph.origin import located
from graphrt.graph.tensor import Tensor, check_tensor


@located
def linear(x: Tensor, w: Weights, *, bias: bool = True) -> Tensor:
    """`x @ w.weight.T + w.bias`, as PyTorch's `Linear`."""
    y = ops.mul_mat(_checked(x, w).tensor("weight", (None, x.shape[-1])), x)
    return y + w.tensor("bias", y.shape[-1:]) if bias else y


@located
def layer_norm(x: Tensor, w: Weights, eps: float = 1e-5, *, bias: bool = True) -> Tensor:
    """`norm(x) * w.weight + w.bias`."""
    y = ops.norm(x, eps) * _checked(x, w).tensor("weight", x.shape[-1:])
    return y + w.tensor("bias", x.shape[-1:]) if bias else y


@located
def rms_norm(x: Tensor, w: Weights, eps: float = 1e-6) -> Tensor:
    """`rms_norm(x) * w.weight`."""
    return ops.rms_norm(x, eps) * _checked(x, w).tensor("weight", x.shape[-1:])


def _checked(x: Tensor, w: Weights) -> Weights:
    check_tensor(x)
    if not isinstance(w, Weights):
        raise GraphError(f"it takes the weights that hold `weight`, not {sketch(w)}")
    return w


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's tanh approximation."""
    # (1 + tanh(y)) / 2 is sigmoid(2 y), which takes fewer instructions.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * ops.sigmoid(x * (slope + slope * 0.044715 * x * x))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": ops.gelu,
    "gelu_python": ops.gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "quick_gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "identity": lambda x: x,
}


def activation(
    cfg: Config, key: str = "hidden_act", default: str = "gelu"
) -> Callable[[Tensor], Tensor]:
    """The function that a config names under this key, by transformers' names."""
    return ACTIVATIONS[cfg.settings.choice(key, ACTIVATIONS, default)]
