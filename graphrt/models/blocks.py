"""The pieces that transformers are made of, in plain ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphrt import ops
from graphrt.errors import ModelError
from graphrt.graph.sizes import Shape, fixed, spell
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Config, Weights


def linear(x: Tensor, w: Weights, *, bias: bool = True) -> Tensor:
    y = ops.mul_mat(_shaped(w, "weight", (*w.weight.shape[:1], x.shape[-1])), x)
    return y + _shaped(w, "bias", y.shape[-1:]) if bias else y


def layer_norm(x: Tensor, w: Weights, eps: float) -> Tensor:
    return ops.norm(x, eps) * _shaped(w, "weight", x.shape[-1:]) + _shaped(w, "bias", x.shape[-1:])


def _shaped(w: Weights, name: str, shape: Shape) -> Tensor:
    """Broadcasting would let some wrong shapes through."""
    if (tensor := w.tensor(name)).shape != shape:
        raise ModelError(
            f"tensor {w}.{name} has shape {spell(tensor.shape)} where the model needs "
            f"{spell(shape)}; check that the weights belong with this config.json"
        )
    return tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[n, heads * d] to [heads, n, d]."""
    length, width = x.shape[0], fixed(x.shape[1])
    if heads < 1 or width % heads:
        raise ModelError(f"{heads} attention heads do not divide the width, {width}")
    return ops.permute(ops.reshape(x, (length, heads, width // heads)), (1, 0, 2))


def merge_heads(x: Tensor) -> Tensor:
    """[heads, n, d] to [n, heads * d]."""
    return ops.reshape(ops.permute(x, (1, 0, 2)), (x.shape[1], -1))


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Scaled dot-product attention. The compiler fuses it, here and in any variant."""
    q, k, v = (split_heads(x, heads) for x in (q, k, v))
    scores = ops.mul_mat(k, q) / math.sqrt(fixed(q.shape[-1]))  # [heads, n, n], never stored.
    return merge_heads(ops.mul_mat(ops.permute(v, (0, 2, 1)), ops.soft_max(scores)))


def gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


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


def activation(cfg: Config, key: str) -> Callable[[Tensor], Tensor]:
    """The activation that a config names under this key."""
    return ACTIVATIONS[cfg.settings.choice(key, ACTIVATIONS, "gelu")]
