"""Small models with layers that are wide enough to be quantized, and samples for them."""

import numpy as np

from graphs import normal, parse


def rows(count, seed=0, size=16):
    return [{"x": normal(size, 64, seed=1000 * seed + number)} for number in range(count)]


def images(count, seed=0):
    return [{"x": normal(2, 3, 16, 16, seed=1000 * seed + number)} for number in range(count)]


def matrix(seed, depth=64, columns=64):
    return normal(depth, columns, seed=seed) / np.float32(np.sqrt(depth))


DENSE_WEIGHTS = {"w1": matrix(1, 64, 96), "b1": normal(96) / 4, "w2": matrix(2, 96, 32)}
DENSE = parse(
    """(float[n,64] x) => (float[n,32] y) {
        first = Gemm(x, w1, b1)
        hidden = Relu(first)
        y = MatMul(hidden, w2)
    }""",
    **DENSE_WEIGHTS,
)


def _filters(seed, count, channels, size):
    return normal(count, channels, size, size, seed=seed) / np.float32(size * np.sqrt(channels / 2))


# A stem, a block with a projection, a plain block, a pool, two branches and a head.
RESIDUAL = parse(
    """(float[n,3,16,16] x) => (float[n,10] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
        a = Relu(stem)
        narrow = Conv<pads = [1, 1, 1, 1]>(a, w1, b1)
        b = Relu(narrow)
        main = Conv<pads = [1, 1, 1, 1]>(b, w2)
        side = Conv(a, w3)
        joined = Add(main, side)
        c = Relu(joined)
        again = Conv<pads = [1, 1, 1, 1]>(c, w4)
        summed = Add(again, c)
        d = Relu(summed)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
        left = Conv(pooled, w5)
        right = Conv<pads = [1, 1, 1, 1]>(pooled, w6)
        both = Concat<axis = 1>(left, right)
        last = Conv(both, w7)
        mean = GlobalAveragePool(last)
        flat = Flatten(mean)
        y = Gemm<transB = 1>(flat, w8)
    }""",
    w0=_filters(0, 16, 3, 3),
    w1=_filters(1, 24, 16, 3),
    b1=normal(24) / 4,
    w2=_filters(2, 32, 24, 3),
    w3=_filters(3, 32, 16, 1),
    w4=_filters(4, 32, 32, 3),
    w5=_filters(5, 16, 32, 1),
    w6=_filters(6, 16, 32, 3),
    w7=_filters(7, 32, 32, 1),
    w8=matrix(8, 10, 32),
)


def planted():
    """Six layers, of which "/fragile" cannot be quantized and "/huge" overflows FP16.

    The first has a large row of weights for a channel that is always 0, which leaves its other
    weights no bits.
    """
    fragile, bias = matrix(2), normal(64) / 4
    fragile[7], bias[7] = 60, -100
    return parse(
        """(float[n,64] x) => (float[n,64] y) {
            first = Gemm(x, w1, b1)
            a = Relu(first)
            fragile = MatMul(a, w2)
            b = Tanh(fragile)
            third = MatMul(b, w3)
            c = Relu(third)
            huge = MatMul(c, w4)
            d = LayerNormalization(huge, ones)
            fifth = MatMul(d, w5)
            e = Tanh(fifth)
            y = MatMul(e, w6)
        }""",
        w1=matrix(1),
        b1=bias,
        w2=fragile,
        w3=matrix(3),
        w4=matrix(4) * np.float32(1e5),
        w5=matrix(5),
        w6=matrix(6),
        ones=np.ones(64, np.float32),
    )


def products(engine):
    """The types of its convolutions and matrix products."""
    return [layer.dtype for layer in engine.layers() if layer.kind in ("conv", "matmul")]
