"""Activation functions and softmax."""

from __future__ import annotations

import math
from typing import Any

from burnish._torch.aten.table import Call, aten, converts
from burnish._torch.aten.terms import Number, Term, opmath


@converts(aten.relu)
def relu(call: Call, x: Term) -> Term:
    return x.apply("Relu")


@converts(aten.relu6)
def relu6(call: Call, x: Term) -> Term:
    return x.maximum(0).minimum(6)


@converts(aten.leaky_relu)
def leaky_relu(call: Call, x: Term, slope: Number) -> Term:
    return x.fill(x < 0, x * slope)


@converts(aten.prelu)
def prelu(call: Call, x: Term, slopes: Term) -> Term:
    return x.fill(x < 0, x * (slopes.along(1, x.rank) if x.rank > 1 else slopes))


@converts(aten._prelu_kernel)
def broadcast_prelu(call: Call, x: Term, slopes: Term) -> Term:
    return x.fill(x < 0, x * slopes)


@converts(aten.elu)
def elu(call: Call, x: Term, alpha: Number, scale: Number, input_scale: Number) -> Term:
    x = x.widen()
    return x.where(x > 0, (x * input_scale).apply("Expm1") * alpha) * scale


@converts(aten.selu)
def selu(call: Call, x: Term) -> Term:
    return elu(call, x, 1.6732632423543772, 1.0507009873554805, 1)


@converts(aten.celu)
def celu(call: Call, x: Term, alpha: Number) -> Term:
    return elu(call, x, alpha, 1, 1 / alpha)


@converts(aten.gelu)
def gelu(call: Call, x: Term, approximate: str = "none") -> Term:
    return x.apply("Gelu", approximate=approximate)


@converts(aten.silu)
def silu(call: Call, x: Term) -> Term:
    return x * x.apply("Sigmoid")


@converts(aten.mish)
def mish(call: Call, x: Term) -> Term:
    return x.widen().apply("Mish")


@converts(aten.hardswish)
def hard_swish(call: Call, x: Term) -> Term:
    return x.apply("HardSwish")


@converts(aten.hardsigmoid)
def hard_sigmoid(call: Call, x: Term) -> Term:
    return x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)


@converts(aten.softplus)
def softplus(call: Call, x: Term, beta: Number, threshold: Number) -> Term:
    scaled = x.widen() * beta
    return (scaled.apply("Softplus") / beta).fill(scaled > threshold, x)


@converts(aten.log_sigmoid, aten.log_sigmoid_forward)
def log_sigmoid(call: Call, x: Term) -> Term:
    return -(-x).apply("Softplus")


@converts(aten.threshold)
def threshold(call: Call, x: Term, limit: Number, value: Number) -> Term:
    return x.fill(x <= call.net.term(limit, x.dtype), value)


@converts(aten.glu)
def gated_linear_unit(call: Call, x: Term, dim: int) -> Term:
    axis, half = x.axis(dim), call.shape[dim]
    return x.narrow(axis, 0, half) * x.narrow(axis, half, half).apply("Sigmoid")


def _scores(call: Call, x: Term) -> Term:
    return x.to(call.dtype).with_rank(1)


@converts(aten.softmax, aten._softmax, aten.special_softmax)
def softmax(call: Call, x: Term, dim: int, *_: Any) -> Term:
    return _scores(call, x).apply("Softmax", axis=x.axis(dim))


@converts(aten._safe_softmax)
def softmax_or_zeros(call: Call, x: Term, dim: int, *_: Any) -> Term:
    top = x.with_rank(1).reduce("Max", [x.axis(dim)]).to(opmath(call.dtype))
    return softmax(call, x, dim).fill(top.equals(-math.inf), 0)


@converts(aten.log_softmax, aten._log_softmax, aten.special_log_softmax)
def log_softmax(call: Call, x: Term, dim: int, *_: Any) -> Term:
    return _scores(call, x).apply("LogSoftmax", axis=x.axis(dim))
