"""Turns PyTorch's formulas for sizes into nodes, which the engine folds back into formulas."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias

import sympy
import torch

from burnish._errors import UnsupportedError

if TYPE_CHECKING:
    from burnish._torch.aten.terms import Emitter, Term

Size: TypeAlias = int | sympy.Expr


def plain(x: Any) -> Any:
    """A symbolic number as its formula, or as a Python number if it is one.

    Comparing formulas, unlike comparing SymInts, adds no guard to the captured program.
    """
    if type(x) is int:
        return x
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        x = x.node.expr
    if isinstance(x, sympy.logic.boolalg.BooleanAtom):
        return bool(x)
    if isinstance(x, sympy.Number):
        return int(x) if x.is_Integer else float(x)
    return x


def _real(x: Term) -> Term:
    return x.to(torch.float64)


def _rounded(op: str) -> Callable[[Term], Term]:
    return lambda x: (x.apply(op) if x.dtype.is_floating_point else x).to(torch.int64)


def _floor_divide(a: Term, b: Term) -> Term:
    return (a / b).apply("Floor") if a.dtype.is_floating_point else (a - a % b) / b


def _chain(function: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda *terms: functools.reduce(function, terms)


# By the name of the formula's class, as PyTorch has several classes for some.
_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "Add": _chain(operator.add),
    "Mul": _chain(operator.mul),
    "And": _chain(operator.and_),
    "Or": _chain(operator.or_),
    "Max": _chain(lambda a, b: a.maximum(b)),
    "Min": _chain(lambda a, b: a.minimum(b)),
    "Not": operator.invert,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "FloorDiv": _floor_divide,
    "CleanDiv": operator.truediv,
    "IntTrueDiv": lambda a, b: _real(a) / b,
    "FloatTrueDiv": lambda a, b: _real(a) / b,
    "Pow": lambda a, b: _real(a).combine("Pow", b),
    "FloatPow": lambda a, b: _real(a).combine("Pow", b),
    "PowByNatural": lambda a, b: a.combine("Pow", b),
    "Equality": lambda a, b: a.equals(b),
    "Unequality": lambda a, b: a.differs(b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Abs": lambda x: x.apply("Abs"),
    "Identity": lambda x: x,
    "ToFloat": _real,
    "TruncToInt": lambda x: x.to(torch.int64),
    "FloorToInt": _rounded("Floor"),
    "floor": _rounded("Floor"),
    "CeilToInt": _rounded("Ceil"),
    "ceiling": _rounded("Ceil"),
    "RoundToInt": _rounded("Round"),
    "OpaqueUnaryFn_sqrt": lambda x: _real(x).apply("Sqrt"),
    "OpaqueUnaryFn_exp": lambda x: _real(x).apply("Exp"),
    "OpaqueUnaryFn_log": lambda x: _real(x).apply("Log"),
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
}


def _as_ratio(x: sympy.Basic) -> tuple[Any, Any] | None:
    """Integer formulas whose quotient rounds as the float formula does, if there are any."""
    kind = type(x).__name__
    if kind == "ToFloat":
        return x.args[0], 1
    if kind == "IntTrueDiv" and x.args[1].is_positive:
        return x.args[0], x.args[1]
    if kind in ("Mul", "FloatTrueDiv") and len(x.args) == 2:
        number, other = x.args if kind == "Mul" else reversed(x.args)
        if not number.is_Number or number <= 0:
            return None
        factor = Fraction(float(number))
        inner = (other, 1) if other.is_integer else _as_ratio(other)
        # A number such as 0.1 is not what it looks like, so its products must stay floats.
        if inner and inner[1] == 1 and factor.denominator <= 1024:
            factor = factor if kind == "Mul" else 1 / factor
            return inner[0] * factor.numerator, factor.denominator
    return None


class Sizes:
    """Where each formula's value can be had. Nothing is emitted until it is asked for."""

    def __init__(self, net: Emitter) -> None:
        self._net = net
        self._sources: dict[sympy.Basic, Callable[[], Term]] = {}
        self._terms: dict[sympy.Basic, Term] = {}

    def copy(self) -> Sizes:
        twin = Sizes(self._net)
        twin._sources, twin._terms = dict(self._sources), dict(self._terms)
        return twin

    def learn(self, formula: Any, source: Callable[[], Term]) -> None:
        """Notes a formula's value, and that of its one unknown part: `8*n + 1` gives `n`."""
        if not isinstance(formula, sympy.Basic) or formula in self._sources:
            return
        self._sources[formula] = source
        if not formula.is_integer:
            return
        unknown = [part for part in sympy.Add.make_args(formula) if not self._has_source(part)]
        if len(unknown) != 1:
            return
        factor, part = unknown[0].as_coeff_Mul()
        rest = formula - unknown[0]
        if factor.is_Integer:
            self._sources.setdefault(part, lambda: (source() - rest) / factor)

    def learn_axis(self, x: Term, axis: int) -> None:
        def source() -> Term:
            size = self._net.emit("Shape", [x], torch.int64, [1], start=axis, end=axis + 1)
            return size.reshape([])

        self.learn(x.shape[axis], source)

    def learn_shape(self, x: Term) -> None:
        for axis, size in enumerate(x.shape):
            if not isinstance(size, int):
                self.learn_axis(x, axis)

    def _has_source(self, part: sympy.Expr) -> bool:
        return bool(part.is_Number) or part.as_coeff_Mul()[1] in self._sources

    def knows(self, formula: Any) -> bool:
        if not isinstance(formula, sympy.Basic) or formula in self._sources:
            return True
        if formula.is_Symbol:
            return self._net.network is None
        return all(map(self.knows, formula.args)) or self._regrouped(formula) is not None

    def _regrouped(self, formula: sympy.Basic) -> tuple[sympy.Basic, ...] | None:
        """Factors that have sources, for a sum or product whose own parts have none."""
        if not (formula.is_Add or formula.is_Mul):
            return None
        for factors in (formula.as_coeff_Mul(), sympy.Mul.make_args(sympy.factor(formula))):
            if formula not in factors and all(
                each.is_Number or self.knows(each) for each in factors
            ):
                return tuple(factors)
        return None

    def term(self, formula: Any) -> Term:
        """An int64, float64 or boolean scalar."""
        formula = plain(formula)
        if not isinstance(formula, sympy.Basic):
            kinds = {bool: torch.bool, int: torch.int64, float: torch.float64}
            return self._net.constant(formula, kinds[type(formula)])
        if formula not in self._terms:
            source = self._sources.get(formula)
            self._terms[formula] = source() if source else self._compute(formula)
        return self._terms[formula]

    def from_parts(self, size: Size) -> Size | Term:
        """A sum or product computed anew, although its value is at hand."""
        if isinstance(size, int) or not (size.is_Add or size.is_Mul):
            return size
        return self._compute(size) if all(map(self.knows, size.args)) else size

    def apply(self, function: Callable[..., Term], *formulas: Any) -> Term:
        terms = [self.term(formula) for formula in formulas]
        dtype = functools.reduce(torch.promote_types, (term.dtype for term in terms))
        return function(*(term.to(dtype) for term in terms))

    def _compute(self, formula: sympy.Basic) -> Term:
        kind, args = type(formula).__name__, formula.args
        if formula.is_Symbol:
            if self._net.network is not None:
                raise UnsupportedError(f"the size {formula} follows from none of the inputs")
            dtype = torch.int64 if formula.is_integer else torch.float64
            return self._net.constant(1, dtype)
        if not all(map(self.knows, args)) and (factors := self._regrouped(formula)):
            return self.apply(_FUNCTIONS["Mul"], *factors)
        if kind == "Pow" and args[1].is_Integer and args[1] > 0:
            return self.apply(_FUNCTIONS["Mul"], *[args[0]] * int(args[1]))
        if kind == "FloorDiv" and formula.is_integer:
            return self._quotient(*args)
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt") and (ratio := _as_ratio(args[0])):
            top, bottom = ratio
            if kind == "TruncToInt":
                return self.apply(operator.truediv, top, bottom)
            return self._quotient(top + bottom - 1 if kind == "CeilToInt" else top, bottom)
        if kind == "Piecewise":
            result = self.term(args[-1].args[0])
            for value, condition in (piece.args for piece in reversed(args[:-1])):
                result = result.fill(self.term(condition), value)
            return result
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"{kind} in the size formula {formula} is not implemented")
        return self.apply(_FUNCTIONS[kind], *args)

    def _quotient(self, top: Any, bottom: Any) -> Term:
        natural = all(sympy.sympify(each).is_nonnegative for each in (top, bottom))
        return self.apply(operator.truediv if natural else _floor_divide, top, bottom)
