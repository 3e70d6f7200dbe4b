"""Transformers' parts in float64 NumPy, written from their papers. Nothing here uses graphrt."""

import math

import numpy as np


def norm(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def attend(q, k, v, heads, rotate=lambda x: x, adjust=lambda scores: scores):
    depth = q.shape[1] // heads
    q, k, v = (x.reshape(len(x), -1, depth).swapaxes(0, 1) for x in (q, k, v))
    k, v = (np.repeat(x, heads // len(x), axis=0) for x in (k, v))
    scores = adjust(rotate(q) @ rotate(k).swapaxes(1, 2) / math.sqrt(depth))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.concatenate(weights / weights.sum(-1, keepdims=True) @ v, axis=1)


def rotated(x, interleaved):
    """Pairs as complex numbers."""
    half = x.shape[-1] // 2
    a, b = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    turns = np.exp(1j * np.outer(np.arange(x.shape[1]), 10000 ** (-np.arange(half) / half)))
    pairs, out = (x[..., a] + 1j * x[..., b]) * turns, np.empty_like(x)
    out[..., a], out[..., b] = pairs.real, pairs.imag
    return out


def alibi_bias(heads, length):
    def slopes(count):
        whole = 2 ** math.floor(math.log2(count))
        geometric = [2 ** (-8 * (n + 1) / whole) for n in range(whole)]
        return geometric + (slopes(2 * whole)[::2][: count - whole] if count > whole else [])

    places = np.arange(length)
    return -np.multiply.outer(slopes(heads), abs(places - places[:, None]))


def t5_bucket(distance):
    """For 32 buckets out to 128. Whole numbers, so that no logarithm can round the wrong way."""
    size = abs(distance)
    far = 8 + sum(size**2 >= 64 * 2**step for step in range(1, 8))
    return (size if size < 8 else far) + 16 * (distance > 0)
