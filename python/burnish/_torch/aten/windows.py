"""Convolutions and pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

from burnish._torch.aten.sizes import Size, plain
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Shape, Term, fixed


def _per_axis(what: str, given: Any, rank: int) -> list[int]:
    values: list[int] = fixed(what, given if isinstance(given, list | tuple) else [given])
    return values * rank if len(values) == 1 else values


def _batched(call: Call, x: Term, rank: int) -> tuple[Term, Shape]:
    """The input and the result's shape, with the batch axis that PyTorch lets a caller omit."""
    return x.with_rank(rank + 2), (1,) * (rank + 2 - x.rank) + call.shape


@converts(aten.convolution, aten._convolution)
def convolution(
    call: Call,
    x: Term,
    weight: Term,
    bias: Term | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *_: Any,
) -> Term:
    refuse_if(not call.dtype.is_floating_point, "convolving integers is not implemented")
    kernel = fixed("kernel size", weight.shape[2:])
    rank = len(kernel)
    dilations = _per_axis("dilation", dilation, rank)
    if padding == "same":
        totals = [spacing * (size - 1) for spacing, size in zip(dilations, kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = _per_axis("padding", 0 if padding == "valid" else padding, rank) * 2
    x, shape = _batched(call, x, rank)
    return call.net.emit(
        "ConvTranspose" if transposed else "Conv",
        [each and each.to(call.dtype) for each in (x, weight, bias)],
        call.dtype,
        shape,
        strides=_per_axis("stride", stride, rank),
        pads=pads,
        dilations=dilations,
        group=fixed("groups", groups),
        output_padding=_per_axis("output padding", output_padding, rank) if transposed else None,
    )


@converts(aten.conv1d, aten.conv2d, aten.conv3d)
def plain_convolution(call: Call, x: Term, weight: Term, bias: Any, *options: Any) -> Term:
    stride, padding, dilation, groups = options
    return convolution(call, x, weight, bias, stride, padding, dilation, False, 0, groups)


@converts(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def transposed_convolution(call: Call, x: Term, weight: Term, bias: Any, *options: Any) -> Term:
    stride, padding, extra, groups, dilation = options
    return convolution(call, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _window(rank: int, kernel: Any, stride: Any, padding: Any, ceil_mode: Any) -> dict[str, Any]:
    return {
        "kernel_shape": _per_axis("kernel size", kernel, rank),
        "strides": _per_axis("stride", stride or kernel, rank),
        "pads": _per_axis("padding", padding, rank) * 2,
        "ceil_mode": ceil_mode,
    }


def max_pool(rank: int, call: Call, x: Term, kernel: Any, *options: Any) -> Term | list[Term]:
    stride, padding, dilation, ceil_mode = options
    window = _window(rank, kernel, stride, padding, ceil_mode)
    window["dilations"] = _per_axis("dilation", dilation, rank)
    x, shape = _batched(call, x, rank)
    if len(call.examples) == 1 or not call.wants(1):
        return call.net.emit("MaxPool", [x], x.dtype, shape, **window)
    y, places = call.net.emit_many(
        "MaxPool", [x], [(x.dtype, shape), (torch.int64, shape)], **window
    )
    # ONNX counts from the start of the tensor, and PyTorch from that of the plane.
    return [y, places % math.prod(x.shape[2:])]


def average_pool(rank: int, call: Call, x: Term, kernel: Any, *options: Any) -> Term:
    stride, padding, ceil_mode, counts_padding, divisor = (*options, None)[:5]
    refuse_if(not x.dtype.is_floating_point, "averaging integers is not implemented")
    refuse_if(divisor and ceil_mode, "divisor_override with ceil_mode is not implemented")
    window = _window(rank, kernel, stride, padding, ceil_mode)
    x, shape = _batched(call, x, rank)
    window["count_include_pad"] = counts_padding or bool(divisor)
    y = call.net.emit("AveragePool", [x], x.dtype, shape, **window)
    return y * (math.prod(window["kernel_shape"]) / divisor) if divisor else y


def _adaptive_pool(kind: str, rank: int, call: Call, x: Term) -> Term:
    x, shape = _batched(call, x, rank)
    pairs = list(zip(x.shape[2:], shape[2:], strict=True))
    if all(count == 1 for _, count in pairs):
        return x.reduce(kind, range(2, x.rank))
    if all(isinstance(n, int) and isinstance(m, int) and m and n % m == 0 for n, m in pairs):
        kernel = [size // count for size, count in pairs]
        op = "MaxPool" if kind == "Max" else "AveragePool"
        return call.net.emit(op, [x], x.dtype, shape, kernel_shape=kernel, strides=kernel)
    x = x.widen()
    for axis in range(2, x.rank):
        x = _pool_unevenly(kind, x, axis, shape[axis])
    return x


def _pool_unevenly(kind: str, x: Term, axis: int, count: Size) -> Term:
    """Gathers windows of the greatest length. A shorter one repeats its last element."""
    size = x.shape[axis]
    index = x.net.iota(count).unsqueeze(1)
    start, end = index * size / count, ((index + 1) * size + (count - 1)) / count
    places = start + x.net.iota(plain(FloorDiv(size, count or 1)) + 2)
    windows = x.take(axis, places.minimum(end - 1))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if kind == "Max":
        return windows.reduce("Max", [axis + 1]).reshape(shape)
    trailing = (1,) * (x.rank - axis - 1)
    inside = (places < end).reshape(places.shape + trailing)
    total = windows.where(inside, 0).reduce("Sum", [axis + 1]).reshape(shape)
    return total / (end - start).along(axis, x.rank)


def adaptive_average_pool(rank: int, call: Call, x: Term, sizes: Sequence[Size]) -> Term:
    return _adaptive_pool("Mean", rank, call, x)


def adaptive_max_pool(rank: int, call: Call, x: Term, sizes: Sequence[Size]) -> Term:
    return _adaptive_pool("Max", rank, call, x)


def _add_pool(pool: Callable[..., Any], *names: str) -> None:
    for rank in (1, 2, 3):
        spelled = [name.format(rank) for name in names]
        packets = [getattr(aten, name) for name in spelled if hasattr(aten, name)]
        converts(*packets)(functools.partial(pool, rank))


_add_pool(max_pool, "max_pool{}d", "max_pool{}d_with_indices")
_add_pool(average_pool, "avg_pool{}d")
_add_pool(adaptive_average_pool, "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
_add_pool(adaptive_max_pool, "adaptive_max_pool{}d")


@converts(aten.col2im)
def fold(call: Call, x: Term, sizes: Sequence[Size], kernel: Any, *options: Any) -> Term:
    dilation, padding, stride = options
    x, net = x.with_rank(3), call.net
    return net.emit(
        "Col2Im",
        [x, net.integers(call.shape[-2:]), net.integers(_per_axis("kernel size", kernel, 2))],
        x.dtype,
        (x.shape[0], *call.shape[-3:]),
        dilations=_per_axis("dilation", dilation, 2),
        pads=_per_axis("padding", padding, 2) * 2,
        strides=_per_axis("stride", stride, 2),
    )
