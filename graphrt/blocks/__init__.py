"""The pieces that transformers are made of. All are plain ops, which a builder could write out."""

from graphrt.blocks.layers import activation, gelu_tanh, layer_norm, linear, rms_norm
from graphrt.blocks.multihead import attention, cached_attention, merge_heads, split_heads
from graphrt.blocks.positions import alibi, buckets, distances, rotary, sinusoids
from graphrt.blocks.ranks import ranks, top_k
from graphrt.blocks.rope import rope

__all__ = [
    "activation", "alibi", "attention", "buckets", "cached_attention", "distances", "gelu_tanh",
    "layer_norm", "linear", "merge_heads", "ranks", "rms_norm", "rope", "rotary", "sinusoids",
    "split_heads", "top_k",
]  # fmt: skip
