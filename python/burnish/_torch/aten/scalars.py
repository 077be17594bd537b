"""Arithmetic on sizes and other Python numbers, and the checks on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from burnish._torch.aten.sizes import plain
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Number, Term

# How to compute a result from its operands, if the inputs do not reveal its formula's symbols.
_ARITHMETIC: dict[object, Callable[..., Term]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.mod: operator.mod,
    operator.neg: operator.neg,
    operator.floordiv: lambda a, b: (a - a % b) / b,
    operator.truediv: lambda a, b: a.to(torch.float64) / b,
    torch.sym_max: Term.maximum,
    torch.sym_min: Term.minimum,
}


@converts(*_ARITHMETIC, operator.pow, operator.pos, operator.abs, operator.and_, operator.or_)
@converts(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
@converts(operator.lshift, operator.rshift, math.floor, math.ceil, math.trunc, math.pow, round)
@converts(torch.sym_float, torch.sym_int, torch.sym_not, torch.sym_ite, torch.sym_sum)
@converts(vars(torch)["_sym_sqrt"], aten.sym_size.int, aten.sym_numel.default)
@converts(aten.sym_stride.int, aten.sym_storage_offset.default)
def formula(call: Call, *operands: Any) -> Any:
    """PyTorch has worked out the result as a formula already."""
    refuse_if(isinstance(call.examples[0], torch.Tensor), "it is not an ATen operator")
    result, sizes = plain(call.examples[0]), call.net.sizes
    if call.net.network is None:
        sizes.term(result)
    elif not sizes.knows(result) and (function := _ARITHMETIC.get(call.node.target)):
        sizes.learn(result, lambda: sizes.apply(function, *operands))
    return result


@converts(aten.item.default, aten._local_scalar_dense.default)
def item(call: Call, x: Term) -> Term:
    return x


@converts(aten._assert_scalar.default)
def check(call: Call, condition: Number, message: str) -> Term | None:
    """Squeezing an axis makes the engine refuse the runs in which its size is not 1.

    The engine drops the check if it would have to wait for the device to make it.
    """
    net = call.net
    if condition is True or not net.sizes.knows(condition):
        return None
    net.name = message
    size = net.term(condition, torch.int64).reshape([1])
    flags = net.emit("ConstantOfShape", [size], torch.float32, [sympy.Dummy(integer=True)])
    return net.emit("Squeeze", [flags, net.integers([0])], torch.float32, [])


@converts(aten._assert_tensor_metadata, aten._assert_async)
@converts(aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def skip(call: Call, *_: Any, **__: Any) -> None:
    return None
