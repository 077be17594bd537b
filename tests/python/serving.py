"""A small text encoder for the tests of the server."""

import numpy as np

from graphs import normal, parse

ENCODER = parse(
    """(int64[n,t] ids, float[n,t] mask) => (float[n,t,8] states, float[n,8] pooled) {
        words = Gather(table, ids)
        mixed = MatMul(words, w)
        states = Tanh(mixed)
        weights = Unsqueeze(mask, last)
        kept = Mul(states, weights)
        pooled = ReduceSum<keepdims = 0>(kept, tokens)
    }""",
    table=normal(50, 16),
    w=normal(16, 8) / 4,
    last=np.array([2]),
    tokens=np.array([1]),
)
PAD = {"ids": 0, "mask": 0}


def sentence(length, rows=1, seed=0):
    ids = np.random.default_rng([length, seed]).integers(0, 50, (rows, length))
    return {"ids": ids, "mask": np.ones((rows, length), np.float32)}
