"""The pieces that transformers are made of. All are plain ops, which a builder could write out."""

from graphrt.blocks.layers import activation, gelu_tanh, layer_norm, linear, rms_norm
from graphrt.blocks.multihead import attention, merge_heads, split_heads
from graphrt.blocks.positions import alibi, buckets, distances, rotary, sinusoids

__all__ = [
    "activation", "alibi", "attention", "buckets", "distances", "gelu_tanh", "layer_norm", "linear",
    "merge_heads", "rms_norm", "rotary", "sinusoids", "split_heads",
]  # fmt: skip
