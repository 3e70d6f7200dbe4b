"""BERT's heads, which every architecture has until it registers its own."""

from collections.abc import Callable

from graphrt.blocks import linear
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.graph.tensor import Tensor
from graphrt.ops import tanh

Head = Callable[[Config, Weights, Tensor], Tensor]


def classify(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return linear(tanh(linear(x[:1], w.pooler.dense)), w.classifier)


STANDARD_HEADS: dict[str, Head] = {"classify": classify}
