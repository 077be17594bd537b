"""Operators that make a tensor from numbers."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from burnish._torch.aten.table import Call, aten, converts, prims
from burnish._torch.aten.terms import Number, Operand, Term, opmath


@converts(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@converts(aten.empty, aten.empty_like, aten.new_empty)
@converts(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def zeros(call: Call, *_: Any) -> Term:
    return full(call, 0)


@converts(aten.ones, aten.ones_like, aten.new_ones)
def ones(call: Call, *_: Any) -> Term:
    return full(call, 1)


@converts(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(call: Call, *arguments: Any) -> Term:
    return call.net.full(call.shape, arguments[-1], call.dtype)


def _is_whole(x: Number) -> bool:
    return isinstance(x, int) or (isinstance(x, sympy.Expr) and bool(x.is_integer))


@converts(aten.arange)
def arange(call: Call, *bounds: Number) -> Term:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    whole = not call.dtype.is_floating_point or (_is_whole(start) and _is_whole(step))
    return call.net.iota(call.shape[0]).to(torch.int64 if whole else torch.float64) * step + start


@converts(prims.iota)
def iota(call: Call, length: Number, start: Number, step: Number, requires_grad: bool) -> Term:
    return call.net.iota(length) * step + start


@converts(aten.linspace)
def linspace(call: Call, start: Operand, end: Operand, steps: Any) -> Term:
    """Each half counts from its own end, so that both ends are exact."""
    net = call.net
    dtype = opmath(call.dtype) if call.dtype.is_floating_point else torch.float64
    start, end = (net.term(x, call.dtype).to(dtype) for x in (start, end))
    index, last = net.iota(steps), net.term(steps - 1, torch.int64).maximum(1)
    step = (end - start) / last
    return (start + step * index).where(index * 2 < last, end - step * (last - index))


@converts(aten.eye)
def eye(call: Call, *_: Any) -> Term:
    rows, columns = map(call.net.iota, call.shape)
    return rows.unsqueeze(1).equals(columns)


@converts(aten.one_hot)
def one_hot(call: Call, x: Term, classes: Any) -> Term:
    if classes == -1:
        call.net.sizes.learn(call.shape[-1], lambda: x.reduce("Max", range(x.rank)).reshape([]) + 1)
    return x.unsqueeze(x.rank).equals(call.net.iota(call.shape[-1]))
