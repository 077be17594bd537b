"""The shapes for which a trace is right. The rules are plain data, so that they can be stored."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from burnish._errors import InputError, UnsupportedError
from burnish._records import Shape, ShapeRange
from burnish._torch.inputs import UNBOUNDED, Example, checked_profiles

# A number, a symbol's name, or a list of an operation's name and its operands.
Expression = Any


class Range(NamedTuple):
    min: int
    opt: int
    max: int


Profile = Mapping[str, Range]

# By the names of sympy's and PyTorch's expression classes.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Identity": lambda value: value,
    "Where": lambda condition, yes, no: yes if condition else no,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "CeilDiv": lambda a, b: -(-a // b),
    "ToFloat": float,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "OpaqueUnaryFn_log2": math.log2,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], math.trunc),
}


def encode(term: Any) -> Expression:
    """From an int, a SymInt or a sympy expression."""
    term = term.node.expr if isinstance(term, torch.SymInt) else term
    kind = type(term).__name__
    if isinstance(term, int) or term.is_Integer:
        return int(term)
    if term.is_Symbol:
        return str(term)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(term)
    if term.is_Number:
        return float(term)
    if kind not in _OPERATIONS:
        raise UnsupportedError(f"its sizes must satisfy a condition with {term} in it")
    return [kind, *map(encode, term.args)]


def evaluate(expression: Expression, values: Mapping[str, int]) -> Any:
    if isinstance(expression, str):
        return values[expression]
    if isinstance(expression, list):
        return _OPERATIONS[expression[0]](*(evaluate(part, values) for part in expression[1:]))
    return expression


def symbols_in(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(symbols_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def holds(condition: Expression, values: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, values))
    except (ArithmeticError, ValueError):
        return False


class Guard(NamedTuple):
    condition: Expression
    text: str


def _shape_text(shape: Iterable[object]) -> str:
    return "x".join("any" if size == UNBOUNDED else str(size) for size in shape) or "a scalar"


@dataclass(frozen=True)
class Sizes:
    """`axes` has each input's sizes. A call must fit one of `profiles` and pass every guard."""

    names: Sequence[str]
    axes: Sequence[Sequence[Expression]]
    profiles: Sequence[Profile]
    guards: Sequence[Guard] = ()

    @functools.cached_property
    def _sources(self) -> dict[str, tuple[int, int]]:
        """For each symbol, the input and axis that give it: itself, or else a linear function."""
        sources: dict[str, tuple[int, int]] = {}
        for bare in (True, False):
            for index, sizes in enumerate(self.axes):
                for axis, size in enumerate(sizes):
                    if isinstance(size, str) == bare and len(symbols := symbols_in(size)) == 1:
                        sources.setdefault(symbols.pop(), (index, axis))
        return sources

    @property
    def symbols(self) -> list[str]:
        return list(self._sources)

    def solve(self, shapes: Sequence[Shape]) -> dict[str, int]:
        return {
            symbol: _inverse(self.axes[index][axis], symbol, shapes[index][axis])
            for symbol, (index, axis) in self._sources.items()
        }

    def shapes_at(self, values: Mapping[str, int]) -> list[Shape]:
        return [tuple(evaluate(size, values) for size in sizes) for sizes in self.axes]

    def spelled(self, text: str) -> str:
        """Puts "x.shape[0]" and the like in place of symbols."""

        def spell(match: re.Match[str]) -> str:
            if match[0] not in self._sources:
                return match[0]
            index, axis = self._sources[match[0]]
            name = f"{self.names[index]}.shape[{axis}]"
            return name if self.axes[index][axis] == match[0] else f"the Dim of {name}"

        return re.sub(r"\b[su]\d+\b", spell, text)

    def objection(self, shapes: Sequence[Shape]) -> str | None:
        """Why a call with these shapes cannot run."""
        for index, (shape, sizes) in enumerate(zip(shapes, self.axes, strict=True)):
            if len(shape) != len(sizes) or any(
                isinstance(size, int) and size != given
                for size, given in zip(sizes, shape, strict=True)
            ):
                return self._outside(index, shape)
        values = self.solve(shapes)
        for index, wanted in enumerate(self.shapes_at(values)):
            if wanted != tuple(shapes[index]):
                pattern = ", ".join(self.spelled(_text(size)) for size in self.axes[index])
                return (
                    f'"{self.names[index]}" is {_shape_text(shapes[index])}, but its shape must '
                    f"be ({pattern})"
                )
        misses = [
            [
                symbol
                for symbol, (low, _, high) in profile.items()
                if not low <= values[symbol] <= high
            ]
            for profile in self.profiles
        ]
        if all(misses):
            index = self._sources[min(misses, key=len)[0]][0]
            return self._outside(index, shapes[index])
        for guard in self.guards:
            if not holds(guard.condition, values):
                given = ", ".join(
                    f"{s} is {values[s]}" for s in sorted(symbols_in(guard.condition))
                )
                return self.spelled(
                    f"the module's code was traced for sizes with {guard.text}, but {given}; "
                    "compile it again with an example of this size"
                )
        return None

    def _outside(self, index: int, shape: Shape) -> str:
        ranges = [range_of(self.axes[index], profile) for profile in self.profiles]
        listed = dict.fromkeys(
            _shape_text(low) + ("" if low == high else f" to {_shape_text(high)}")
            for low, _, high in ranges
        )
        return (
            f'"{self.names[index]}" is {_shape_text(shape)}, but the module was compiled for '
            f"{' or '.join(listed)}; compile it with a burnish.Input whose range has this shape "
            "(optimize_model takes ranges as dynamic_info)"
        )

    def with_profiles(self, shapes: Any) -> Sizes:
        """Narrows to the profiles of `shapes`, leaving out those that this trace cannot serve."""
        ranks = {name: len(sizes) for name, sizes in zip(self.names, self.axes, strict=True)}
        given = checked_profiles(shapes, ranks)
        if not given:
            return self
        profiles = [self._narrowed(ranges) for ranges in given]
        return replace(self, profiles=[profile for profile in profiles if profile is not None])

    def _narrowed(self, ranges: Mapping[str, ShapeRange]) -> Profile | None:
        profile = dict(self.profiles[0])
        for name, shape_range in reversed(list(ranges.items())):
            for size, (low, opt, high) in zip(
                self.axes[self.names.index(name)], zip(*shape_range, strict=True), strict=True
            ):
                if isinstance(size, int) and not low <= size <= high:
                    return None
                if len(symbols := symbols_in(size)) == 1:
                    symbol = symbols.pop()
                    wanted = _inverse_range(size, symbol, Range(low, opt, high))
                    if (both := _intersection(wanted, profile[symbol])) is None:
                        return None
                    profile[symbol] = both
        return profile

    def to_json(self) -> dict[str, Any]:
        fields = ("names", "axes", "profiles", "guards")
        return {name: getattr(self, name) for name in fields}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Sizes:
        profiles = [{s: Range(*sizes) for s, sizes in item.items()} for item in data["profiles"]]
        return Sizes(data["names"], data["axes"], profiles, [Guard(*g) for g in data["guards"]])


def _text(size: Expression) -> str:
    if not isinstance(size, list):
        return str(size)
    parts = [f"({_text(part)})" if isinstance(part, list) else _text(part) for part in size[1:]]
    sign = {"Add": " + ", "Mul": " * ", "FloorDiv": " // "}.get(size[0])
    return sign.join(parts) if sign else f"{size[0]}({', '.join(parts)})"


def _inverse(size: Expression, symbol: str, value: int, round_up: bool = False) -> int:
    if size == symbol or value == UNBOUNDED:
        return value
    offset = evaluate(size, {symbol: 0})
    step = max(1, evaluate(size, {symbol: 1}) - offset)
    return int(max(0, (value - offset + (step - 1) * round_up) // step))


def _inverse_range(size: Expression, symbol: str, sizes: Range) -> Range:
    low = _inverse(size, symbol, sizes.min, round_up=True)
    return Range(low, _inverse(size, symbol, sizes.opt), _inverse(size, symbol, sizes.max))


def _intersection(first: Range, second: Range) -> Range | None:
    """It is tuned as near to the first's size as it can be."""
    low, high = max(first.min, second.min), min(first.max, second.max)
    return Range(low, min(max(first.opt, low), high), high) if low <= high else None


def _bounds(size: Expression, profile: Profile) -> tuple[float, float]:
    """Interval arithmetic. It may be too wide, but never too narrow."""
    if isinstance(size, str):
        span = profile.get(size, Range(0, 0, UNBOUNDED))
        return span.min, math.inf if span.max == UNBOUNDED else span.max
    if not isinstance(size, list):
        return size, size
    name, parts = size[0], [_bounds(part, profile) for part in size[1:]]
    lows, highs = zip(*parts, strict=True)
    if name in ("Add", "Max", "Min"):
        return _OPERATIONS[name](*lows), _OPERATIONS[name](*highs)
    if name == "Mul":
        low, high = parts[0]
        for part in parts[1:]:
            corners = [a * b if a and b else 0 for a in (low, high) for b in part]
            low, high = min(corners), max(corners)
        return low, high
    rising = name in ("FloorDiv", "CleanDiv") or (name.startswith("Pow") and lows[0] >= 0)
    if rising and isinstance(size[2], int) and size[2] > 0:
        low, high = (x if math.isinf(x) else _OPERATIONS[name](x, size[2]) for x in parts[0])
        return low, high
    return -math.inf, math.inf


def range_of(sizes: Iterable[Expression], profile: Profile) -> ShapeRange:
    """A size that depends on data is tuned for a guess."""
    guess = 64
    ranges = []
    for size in sizes:
        low, high = (int(min(max(bound, 0), UNBOUNDED)) for bound in _bounds(size, profile))
        tuned = {s: profile[s].opt if s in profile else guess for s in symbols_in(size)}
        ranges.append((low, min(max(int(evaluate(size, tuned)), low), high), high))
    return ShapeRange(*(tuple(item[part] for item in ranges) for part in range(3)))


def traced_sizes(examples: Sequence[Example], traced: Sequence[torch.Tensor]) -> Sizes:
    """The declared ranges, in terms of the symbols that the trace chose, and its assumptions."""
    axes = [[encode(size) for size in tensor.shape] for tensor in traced]
    profile: dict[str, Range] = {}
    for example, sizes in zip(examples, axes, strict=True):
        for index, axis in example.axes.items():
            if len(symbols := symbols_in(sizes[index])) != 1:
                continue
            symbol = symbols.pop()
            declared = Range(axis.low, example.tensor.shape[index], axis.high)
            wanted = _inverse_range(sizes[index], symbol, declared)
            both = _intersection(profile.get(symbol, wanted), wanted)
            if both is None:
                raise InputError(
                    f'the module needs axis {index} of "{example.name}" to match another axis, '
                    "and their ranges have no size in common"
                )
            profile[symbol] = both
    guards = [
        Guard(encode(condition), _condition_text(condition))
        for condition in _assumptions(traced)
        if condition.free_symbols and {str(s) for s in condition.free_symbols} <= profile.keys()
    ]
    return Sizes([example.name for example in examples], axes, [profile], guards)


def _assumptions(traced: Sequence[torch.Tensor]) -> list[Any]:
    sizes: list[Any] = [size for x in traced for size in x.shape if isinstance(size, torch.SymInt)]
    if not sizes:
        return []
    environment = sizes[0].node.shape_env
    conditions = [guard.expr for guard in environment.guards]
    for checks in environment.deferred_runtime_asserts.values():
        conditions += [check.expr for check in checks]
    # Only substitution: simplifying would use each condition to prove itself.
    substitutes = {symbol: environment.replace(symbol) for symbol in environment.replacements}
    return list(dict.fromkeys(condition.xreplace(substitutes) for condition in conditions))


def _condition_text(condition: Any) -> str:
    if condition.is_Relational:
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
