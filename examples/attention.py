"""Scaled dot-product attention over (heads, tokens, features)."""

import cupy as cp


def naive(q, k, v):
    scores = q @ k.transpose(0, 2, 1) * q.shape[-1] ** -0.5
    weights = cp.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights @ v


def chunked(q, k, v, rows=512):
    out = cp.empty_like(q)
    for start in range(0, q.shape[1], rows):
        out[:, start : start + rows] = naive(q[:, start : start + rows], k, v)
    return out
