"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from burnish._torch.aten.pointwise import is_nan
from burnish._torch.aten.sizes import Size
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Term, concat, fixed, opmath, replaced

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Term, dims: Dims) -> list[int]:
    """No axes means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, listed)) if x.rank else []


def _reduction(kind: str, for_booleans: str | None = None) -> Callable[..., Term]:
    def convert(call: Call, x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
        chosen = for_booleans if call.dtype == torch.bool else None
        return x.to(call.dtype).reduce(chosen or kind, _axes(x, dims))

    return convert


converts(aten.sum)(_reduction("Sum", "Max"))
converts(aten.prod)(_reduction("Prod", "Min"))
converts(aten.amax, aten.max.default)(_reduction("Max"))
converts(aten.amin, aten.min.default)(_reduction("Min"))
converts(aten.logsumexp)(_reduction("LogSumExp"))


@converts(aten.mean)
def mean(call: Call, x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
    axes = _axes(x, dims)
    if any(x.shape[axis] == 0 for axis in axes):
        return call.net.full(call.shape, math.nan, call.dtype)
    return x.to(call.dtype).reduce("Mean", axes)


def _quantifier(kind: str) -> Callable[..., Term]:
    def convert(call: Call, x: Term, dims: Dims = None, keepdim: bool = False) -> Term:
        """Here an empty list does mean no axes."""
        return x.to(torch.bool).reduce(kind, [] if dims in ([], ()) else _axes(x, dims))

    return convert


converts(aten.any)(_quantifier("Max"))
converts(aten.all)(_quantifier("Min"))


@converts(aten.count_nonzero)
def count_nonzero(call: Call, x: Term, dims: Dims) -> Term:
    return x.to(torch.bool).to(torch.int64).reduce("Sum", _axes(x, dims))


def _ordered(x: Term) -> Term:
    return x.with_rank(1).to(torch.uint8 if x.dtype == torch.bool else x.dtype)


def _position(kind: str) -> Callable[..., Term]:
    def convert(call: Call, x: Term, dim: int | None, keepdim: bool) -> Term:
        x = _ordered(x.reshape([x.count]) if dim is None else x)
        axis = x.axis(dim or 0)
        return call.net.emit("Arg" + kind, [x], torch.int64, replaced(x.shape, axis, 1), axis=axis)

    return convert


def _extreme_and_position(kind: str) -> Callable[..., list[Term]]:
    return lambda call, x, *rest: [
        _reduction(kind)(call, x, *rest),
        _position(kind)(call, x, *rest),
    ]


converts(aten.argmax)(_position("Max"))
converts(aten.argmin)(_position("Min"))
converts(aten.max.dim)(_extreme_and_position("Max"))
converts(aten.min.dim)(_extreme_and_position("Min"))


def variance_and_mean(x: Term, axes: Sequence[int], correction: Any = 0) -> list[Term]:
    x = x.widen()
    center = x.reduce("Mean", axes)
    deviation = x - center
    count = math.prod(x.shape[axis] for axis in axes)
    if correction == 0 and count != 0:
        return [(deviation * deviation).reduce("Mean", axes), center]
    freedom = (x.operand(count) - correction).maximum(0)
    return [(deviation * deviation).reduce("Sum", axes) / freedom, center]


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def convert(call: Call, x: Term, *given: Any, correction: Any = None, **_: Any) -> Any:
        """The overloads take (unbiased), (dims, unbiased, keepdim) or (dims, *, correction)."""
        if isinstance(given[0], bool):
            given = (None, *given)
        if correction is None:
            correction = int(given[1]) if len(given) > 1 else 1
        variance, center = variance_and_mean(x, _axes(x, given[0]), correction)
        result = variance.apply("Sqrt") if root else variance
        return [result, center] if with_mean else result

    return convert


converts(aten.var)(_spread(root=False, with_mean=False))
converts(aten.std)(_spread(root=True, with_mean=False))
converts(aten.var_mean)(_spread(root=False, with_mean=True))
converts(aten.std_mean)(_spread(root=True, with_mean=True))


@converts(aten.linalg_vector_norm, aten.norm)
def vector_norm(call: Call, x: Term, order: Any = 2, dims: Dims = None, *_: Any) -> Term:
    return _norm(x.to(opmath(call.dtype)), order, _axes(x, dims))


@converts(aten.cdist, aten._cdist_forward)
def distances(call: Call, a: Term, b: Term, order: float, mode: int | None) -> Term:
    gaps = a.widen().unsqueeze(a.rank - 1) - b.unsqueeze(b.rank - 2)
    return _norm(gaps, order, [gaps.rank - 1])


def _norm(x: Term, order: Any, axes: Sequence[int]) -> Term:
    order = 2 if order is None else fixed("order", order)
    if order in (1, 2):
        return x.reduce(f"L{order:.0f}", axes)
    if order == 0:
        return x.differs(0).to(x.dtype).reduce("Sum", axes)
    if math.isinf(order):
        return x.apply("Abs").reduce("Max" if order > 0 else "Min", axes)
    return x.apply("Abs").combine("Pow", order).reduce("Sum", axes).combine("Pow", 1 / order)


def _running(op: str) -> Callable[..., Term]:
    def convert(call: Call, x: Term, dim: int) -> Term:
        dtype = torch.int64 if call.dtype == torch.bool else call.dtype
        terms = x.to(call.dtype).to(dtype).with_rank(1)
        return terms.apply(op, call.net.constant(x.axis(dim), torch.int64))

    return convert


converts(aten.cumsum)(_running("CumSum"))
converts(aten.cumprod)(_running("CumProd"))


@converts(aten.logcumsumexp)
def running_log_sum_exp(call: Call, x: Term, dim: int) -> Term:
    return x.with_rank(1).apply("LogCumSumExp", axis=x.axis(dim))


@converts(aten.diff)
def difference(call: Call, x: Term, times: int, dim: int, before: Any, after: Any) -> Term:
    if times == 0:
        return x
    axis = x.axis(dim)
    x = concat([part.to(call.dtype) for part in (before, x, after) if part], axis)
    for _ in range(times):
        if x.shape[axis] == 0:
            break
        length = x.shape[axis] - 1
        later, earlier = x.narrow(axis, 1, length), x.narrow(axis, 0, length)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@converts(aten.topk)
def top_k(call: Call, x: Term, count: Size, dim: int, largest: bool, *_: Any) -> list[Term]:
    x = _ordered(x)
    shape = replaced(x.shape, x.axis(dim), count)
    types = [(x.dtype, shape), (torch.int64, shape)]
    inputs = [x, call.net.integers([count])]
    return call.net.emit_many("TopK", inputs, types, axis=x.axis(dim), largest=largest)


@converts(aten.sort)
def sort(call: Call, x: Term, dim: int = -1, descending: bool = False, **_: Any) -> list[Term]:
    return top_k(call, x, x.shape[dim] if x.rank else 1, dim, descending)


@converts(aten.argsort)
def argsort(call: Call, x: Term, dim: int = -1, descending: bool = False, **_: Any) -> Term:
    return sort(call, x, dim, descending)[1]


@converts(aten.median.default, aten.median.dim)
def median(call: Call, x: Term, dim: int | None = None, keepdim: bool = False) -> Term | list[Term]:
    """The lower of the middle elements, or else a NaN, which sorts last."""
    refuse_if(x.count == 0, "it has no elements")
    x = (x.reshape([x.count]) if dim is None else x).with_rank(1)
    axis = x.axis(dim or 0)
    last = call.net.term(x.shape[axis] - 1, torch.int64)
    results = sort(call, x, axis)
    has_nan = is_nan(results[0].take(axis, last))
    results = [y.take(axis, last / 2).fill(has_nan, y.take(axis, last)) for y in results]
    return results[0] if dim is None else results
