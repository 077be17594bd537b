"""Elementwise arithmetic, comparisons and logic, with PyTorch's type promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from burnish._torch.aten.table import Call, aten, converts, prims, refuse_if
from burnish._torch.aten.terms import Number, Operand, Term, fixed, opmath

DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_type(x: Number) -> torch.dtype:
    if isinstance(x, bool) or (isinstance(x, sympy.Basic) and not isinstance(x, sympy.Expr)):
        return torch.bool
    whole = isinstance(x, int) or (isinstance(x, sympy.Expr) and x.is_integer)
    return torch.int64 if whole else torch.get_default_dtype()


def promoted(*operands: Operand) -> torch.dtype:
    """Tensors with axes decide. Those without, and then numbers, can only raise the kind."""
    tensors = [x for x in operands if isinstance(x, Term)]
    tiers = (
        [x.dtype for x in tensors if x.rank],
        [x.dtype for x in tensors if not x.rank],
        [_number_type(x) for x in operands if not isinstance(x, Term)],
    )
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_kind)


def _operand(call: Call, x: Operand) -> Term:
    """In the result's type, except that a scalar is not rounded to 16 bits."""
    is_scalar = not isinstance(x, Term) or (not x.rank and x.dtype != call.dtype)
    return call.net.term(x, opmath(call.dtype) if is_scalar else call.dtype)


def _wide(call: Call, x: Operand) -> Term:
    return call.net.term(x, opmath(call.dtype))


def _scaled(call: Call, x: Operand, alpha: Number) -> Term:
    return _operand(call, x) if alpha == 1 else _wide(call, x) * alpha


def _commuted(function: Callable[[Term, Term], Term], call: Call, a: Term, b: Term) -> Term:
    """Leads with the operand that has the result's type, which saves a cast."""
    return function(a, b) if a.dtype == call.dtype else function(b, a)


@converts(aten.add)
def add(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Term:
    return _commuted(operator.add, call, _operand(call, a), _scaled(call, b, alpha))


@converts(aten.sub, aten.subtract)
def subtract(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Term:
    return _operand(call, a) - _scaled(call, b, alpha)


@converts(aten.rsub)
def subtract_from(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Term:
    return subtract(call, b, a, alpha)


@converts(aten.mul, aten.multiply)
def multiply(call: Call, a: Operand, b: Operand) -> Term:
    return _commuted(operator.mul, call, _operand(call, a), _operand(call, b))


@converts(aten.div, aten.divide, aten.true_divide)
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    quotient = _operand(call, a) / _operand(call, b)
    return truncate(call, quotient) if rounding_mode == "trunc" else quotient


@converts(aten.floor_divide)
def floor_divide(call: Call, a: Operand, b: Operand) -> Term:
    a, b = _wide(call, a), _wide(call, b)
    rest = a.combine("Mod", b, fmod=1)
    borrows = rest.differs(0) & ((rest < 0) ^ (b < 0))
    if not call.dtype.is_floating_point:
        return a / b - borrows
    # The rounded quotient may lie on the wrong side of an integer, as 1 / 0.1 does.
    return (((a - rest) / b).apply("Round") - borrows).fill(b.equals(0), a / b)


@converts(aten.remainder)
def remainder(call: Call, a: Operand, b: Operand) -> Term:
    return call.net.term(a, call.dtype) % call.net.term(b, call.dtype)


@converts(aten.fmod)
def truncated_remainder(call: Call, a: Operand, b: Operand) -> Term:
    return call.net.term(a, call.dtype).combine("Mod", call.net.term(b, call.dtype), fmod=1)


@converts(aten.pow, aten.float_power)
def power(call: Call, base: Operand, exponent: Operand) -> Term:
    x = _operand(call, base)
    if exponent == 2:
        return x * x
    if exponent == 3:
        return x.widen() * x * x
    if exponent == 0.5:
        return x.apply("Sqrt")
    if exponent == -0.5:
        return inverse_root(call, x)
    if call.dtype == torch.bool:
        return x | ~_operand(call, exponent)
    return x.combine("Pow", _operand(call, exponent))


@converts(aten.square)
def square(call: Call, x: Term) -> Term:
    return power(call, x, 2)


@converts(aten.rsqrt)
def inverse_root(call: Call, x: Term) -> Term:
    return _wide(call, x).apply("Sqrt").apply("Reciprocal")


def _unary(op: str) -> Callable[[Call, Term], Term]:
    return lambda call, x: x.to(call.dtype).apply(op)


for _op in (
    *("Abs", "Neg", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
    *("Asinh", "Acosh", "Atanh"),
):
    converts(getattr(aten, _op.lower()).default)(_unary(_op))


def _rounding(op: str) -> Callable[[Call, Term], Term]:
    return lambda call, x: x.apply(op) if x.dtype.is_floating_point else x


converts(aten.floor.default)(_rounding("Floor"))
converts(aten.ceil.default)(_rounding("Ceil"))
converts(aten.round.default)(_rounding("Round"))


@converts(aten.round.decimals)
def round_to_decimals(call: Call, x: Term, decimals: int) -> Term:
    if decimals < 0:
        return (x.widen() / 10.0**-decimals).apply("Round") * 10.0**-decimals
    return (x.widen() * 10.0**decimals).apply("Round") / 10.0**decimals


@converts(aten.trunc, aten.fix)
def truncate(call: Call, x: Term) -> Term:
    return x.apply("Ceil").where(x < 0, x.apply("Floor")) if x.dtype.is_floating_point else x


@converts(aten.frac)
def fraction(call: Call, x: Term) -> Term:
    return x - truncate(call, x)


@converts(aten.sign, aten.sgn)
def sign(call: Call, x: Term) -> Term:
    """Unlike ONNX's, it is 0 for NaN."""
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0)


@converts(aten.exp2)
def exp2(call: Call, x: Term) -> Term:
    return _wide(call, 2).combine("Pow", x)


@converts(aten.log2)
def log2(call: Call, x: Term) -> Term:
    """Float64 keeps it exact for powers of two, which models round to a level or a bucket."""
    return x.to(torch.float64).apply("Log") / math.log(2)


@converts(aten.log10)
def log10(call: Call, x: Term) -> Term:
    return x.to(torch.float64).apply("Log") / math.log(10)


@converts(aten.atan2, aten.arctan2)
def angle(call: Call, y: Term, x: Term) -> Term:
    y, x = _wide(call, y), _wide(call, x)
    rise, run = y.apply("Abs"), x.apply("Abs")
    slope = (rise / run).fill(rise.equals(run), (rise > 0).to(y.dtype))
    acute = slope.apply("Atan")
    turn = acute.fill(_is_negative(x), math.pi - acute)
    return turn.fill(_is_negative(y), -turn)


def _is_negative(x: Term) -> Term:
    """Negative zero counts."""
    return (x < 0) | (x.apply("Reciprocal") < 0)


@converts(aten.signbit)
def sign_bit(call: Call, x: Term) -> Term:
    return _is_negative(x) if x.dtype.is_floating_point else x.to(torch.int64) < 0


@converts(aten.copysign)
def copy_sign(call: Call, x: Term, sign: Operand) -> Term:
    size = x.to(call.dtype).apply("Abs")
    return size.fill(_is_negative(_wide(call, sign)), -size)


@converts(aten.hypot)
def hypotenuse(call: Call, a: Term, b: Term) -> Term:
    """The squares of float32 numbers cannot overflow in float64."""
    a, b = a.to(torch.float64), b.to(torch.float64)
    return (a * a + b * b).apply("Sqrt")


@converts(aten.ldexp)
def scale_by_power_of_two(call: Call, x: Term, exponent: Term) -> Term:
    refuse_if(not call.dtype.is_floating_point, "it is implemented only for floats")
    return _wide(call, x) * exp2(call, exponent)


@converts(aten.logaddexp)
def log_add_exp(call: Call, a: Term, b: Term) -> Term:
    a, b = _wide(call, a), _wide(call, b)
    gap = (a - b).apply("Abs").fill(a.equals(b), 0)
    return a.maximum(b) + (-gap).apply("Softplus")


@converts(aten.addcmul)
def add_product(call: Call, x: Term, a: Term, b: Term, value: Number = 1) -> Term:
    return _wide(call, x) + _wide(call, a) * value * b


@converts(aten.addcdiv)
def add_quotient(call: Call, x: Term, a: Term, b: Term, value: Number = 1) -> Term:
    return _wide(call, x) + _wide(call, a) * value / b


@converts(aten.lerp)
def interpolate(call: Call, start: Term, end: Term, weight: Operand) -> Term:
    start, end, weight = (_wide(call, x) for x in (start, end, weight))
    span = end - start
    return (start + span * weight).where(weight.apply("Abs") < 0.5, end - span * (1 - weight))


@converts(aten.maximum, aten.max.other, aten.clamp_min)
def maximum(call: Call, a: Term, b: Operand) -> Term:
    return a.to(call.dtype).maximum(_operand(call, b))


@converts(aten.minimum, aten.min.other, aten.clamp_max)
def minimum(call: Call, a: Term, b: Operand) -> Term:
    return a.to(call.dtype).minimum(_operand(call, b))


@converts(aten.clamp, aten.clip, aten.hardtanh)
def clamp(call: Call, x: Term, low: Operand | None, high: Operand | None) -> Term:
    x = x if low is None else maximum(call, x, low)
    return x if high is None else minimum(call, x, high)


def is_nan(x: Term) -> Term:
    if not x.dtype.is_floating_point:
        return x.net.full(x.shape, False, torch.bool)
    return x.net.emit("IsNaN", [x], torch.bool, x.shape)


converts(aten.isnan)(lambda call, x: is_nan(x))


@converts(aten.fmax)
def maximum_of_numbers(call: Call, a: Term, b: Term) -> Term:
    return maximum(call, a, b).fill(is_nan(a), b).fill(is_nan(b), a)


@converts(aten.fmin)
def minimum_of_numbers(call: Call, a: Term, b: Term) -> Term:
    return minimum(call, a, b).fill(is_nan(a), b).fill(is_nan(b), a)


@converts(aten.isinf)
def is_infinite(call: Call, x: Term) -> Term:
    return x.apply("Abs").equals(math.inf) if x.dtype.is_floating_point else is_nan(x)


@converts(aten.isfinite)
def is_finite(call: Call, x: Term) -> Term:
    return x.apply("Abs") < math.inf if x.dtype.is_floating_point else ~is_nan(x)


@converts(aten.nan_to_num)
def make_finite(call: Call, x: Term, nan: Any, high: Any, low: Any) -> Term:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    y = x.fill(is_nan(x), 0 if nan is None else nan)
    y = y.fill(x.equals(math.inf), limits.max if high is None else high)
    return y.fill(x.equals(-math.inf), limits.min if low is None else low)


def _in_common_type(function: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    def convert(call: Call, a: Operand, b: Operand) -> Term:
        dtype = promoted(a, b)
        return function(call.net.term(a, dtype), call.net.term(b, dtype))

    return convert


def _logical(function: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda call, a, b: function(a.to(torch.bool), b.to(torch.bool))


def _shift(direction: str) -> Callable[..., Term]:
    return _in_common_type(lambda a, b: a.combine("BitShift", b, direction=direction))


converts(aten.eq)(_in_common_type(Term.equals))
converts(aten.ne, aten.not_equal)(_in_common_type(Term.differs))
converts(aten.lt, aten.less)(_in_common_type(operator.lt))
converts(aten.le, aten.less_equal)(_in_common_type(operator.le))
converts(aten.gt, aten.greater)(_in_common_type(operator.gt))
converts(aten.ge, aten.greater_equal)(_in_common_type(operator.ge))
converts(aten.bitwise_and, aten.__and__)(_in_common_type(operator.and_))
converts(aten.bitwise_or, aten.__or__)(_in_common_type(operator.or_))
converts(aten.bitwise_xor, aten.__xor__)(_in_common_type(operator.xor))
converts(aten.bitwise_left_shift, aten.__lshift__)(_shift("LEFT"))
converts(aten.bitwise_right_shift, aten.__rshift__)(_shift("RIGHT"))
converts(aten.logical_and)(_logical(operator.and_))
converts(aten.logical_or)(_logical(operator.or_))
converts(aten.logical_xor)(_logical(operator.xor))


@converts(aten.bitwise_not, aten.logical_not)
def invert(call: Call, x: Term) -> Term:
    return ~x.to(call.dtype)


@converts(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(call: Call, condition: Term, a: Operand, b: Operand) -> Term:
    return call.net.term(a, call.dtype).where(condition.to(torch.bool), b)


@converts(aten.masked_fill)
def masked_fill(call: Call, x: Term, mask: Term, value: Operand) -> Term:
    return x.fill(mask.to(torch.bool), value)


@converts(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type, prims.device_put)
@converts(aten.clone, aten.contiguous, aten.alias, aten.alias_copy, aten.detach, aten.detach_copy)
@converts(aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj, aten.resolve_neg)
@converts(aten.positive, aten.real)
def cast(call: Call, x: Term, *_: Any, **__: Any) -> Term:
    return x.to(call.dtype)


@converts(aten.copy.default)
def copy(call: Call, target: Term, source: Operand, non_blocking: bool) -> Term:
    return call.net.full(target.shape, source, target.dtype)


@converts(*DROPOUTS, aten.native_dropout)
def dropout(call: Call, x: Term, p: float, train: bool | None) -> Term:
    refuse_if(train is not False and fixed("rate", p) > 0, "it is in training mode; call eval()")
    return x
