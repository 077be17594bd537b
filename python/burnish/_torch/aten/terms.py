"""Values of a network that know their type and shape, and the emitter that makes them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch

from burnish._core import Value
from burnish._errors import UnsupportedError
from burnish._network import Network
from burnish._torch.aten.sizes import Size, Sizes, plain

Shape: TypeAlias = tuple[Size, ...]
Number: TypeAlias = bool | int | float | sympy.Basic
Operand: TypeAlias = "Term | Number"

HALVES = (torch.float16, torch.bfloat16)
END = 2**63 - 1


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes in."""
    return torch.float32 if dtype in HALVES else dtype


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
    return tuple(result)


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Emitter:
    """Adds nodes to a network. Without one it only follows types and shapes, as a rehearsal."""

    def __init__(self, network: Network | None) -> None:
        self.network = network
        self.name = ""
        self.sizes = Sizes(self)
        self._constants: dict[object, Term] = {}

    @contextlib.contextmanager
    def body(self) -> Iterator[Network | None]:
        """Sends nodes to a new subgraph, and afterwards forgets the values made in it."""
        outer = self.network, self.name, self.sizes, self._constants
        self.network = self.network and self.network.subgraph()
        self.sizes, self._constants = self.sizes.copy(), dict(self._constants)
        try:
            yield self.network
        finally:
            self.network, self.name, self.sizes, self._constants = outer

    def emit_many(
        self,
        op: str,
        inputs: Sequence[Term | None],
        types: Sequence[tuple[torch.dtype, Sequence[Size]]],
        /,
        **attributes: Any,
    ) -> list[Term]:
        values: Sequence[Value | None] = [None] * len(types)
        if self.network is not None:
            given = [None if term is None else term.value for term in inputs]
            values = self.network.add_node(
                op, given, outputs=len(types), name=self.name, **attributes
            )
        return [Term(self, value, *each) for value, each in zip(values, types, strict=True)]

    def emit(
        self,
        op: str,
        inputs: Sequence[Term | None],
        dtype: torch.dtype,
        shape: Sequence[Size],
        /,
        **attributes: Any,
    ) -> Term:
        """An ONNX node whose result has that type and shape."""
        return self.emit_many(op, inputs, [(dtype, shape)], **attributes)[0]

    def constant(self, numbers: Any, dtype: torch.dtype) -> Term:
        """A number or a list of them. NumPy holds it, since torch may be making fake tensors."""
        if dtype in HALVES:
            return self.constant(numbers, torch.float32).to(dtype)
        key = (repr(numbers), dtype)
        if key not in self._constants:
            with np.errstate(all="ignore"):
                array = np.array(numbers).astype(str(dtype).removeprefix("torch."))
            value = self.network.add_constant(array) if self.network else None
            self._constants[key] = Term(self, value, dtype, array.shape)
        return self._constants[key]

    def term(self, x: Operand, dtype: torch.dtype) -> Term:
        if isinstance(x, Term):
            return x.to(dtype)
        x = plain(x)
        if isinstance(x, sympy.Basic):
            return self.sizes.term(x).to(dtype)
        return self.constant(x, dtype)

    def integers(self, sizes: Sequence[Size | Term]) -> Term:
        """An int64 list, which the engine keeps as formulas."""
        sizes = [plain(size) for size in sizes]
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, torch.int64)
        return concat([self.term(size, torch.int64).reshape([1]) for size in sizes], 0)

    def full(self, shape: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Term:
        return self.term(fill, dtype).expand(shape)

    def iota(self, length: Size) -> Term:
        bounds = [self.term(bound, torch.int64) for bound in (0, length, 1)]
        return self.emit("Range", bounds, torch.int64, [length])


class Term:
    """A tensor in the network.

    Arithmetic broadcasts and has the type of the left term. A number keeps float32's precision
    next to a 16-bit float. `==` is identity; `equals` compares elements.
    """

    __slots__ = ("dtype", "net", "shape", "value")

    def __init__(
        self, net: Emitter, value: Value | None, dtype: torch.dtype, shape: Sequence[Size]
    ) -> None:
        self.net, self.value, self.dtype = net, value, dtype
        self.shape: Shape = tuple(map(plain, shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def known_as(self, shape: Sequence[Size]) -> Term:
        """The same value, with other formulas for its sizes."""
        return Term(self.net, self.value, self.dtype, shape)

    def apply(self, op: str, /, *others: Term | None, **attributes: Any) -> Term:
        """An ONNX node whose result is like its first input."""
        return self.net.emit(op, [self, *others], self.dtype, self.shape, **attributes)

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        return self.net.emit("Cast", [self], dtype, self.shape, to=dtype)

    def widen(self) -> Term:
        return self.to(opmath(self.dtype))

    def operand(self, other: Operand) -> Term:
        """`other` in a type that the engine combines with this one."""
        if isinstance(other, Term) and opmath(other.dtype) == opmath(self.dtype):
            return other
        return self.net.term(other, opmath(self.dtype))

    def combine(self, op: str, other: Operand, /, **attributes: Any) -> Term:
        other = self.operand(other)
        shape = broadcast_shapes(self.shape, other.shape)
        return self.net.emit(op, [self, other], self.dtype, shape, **attributes)

    def compare(self, op: str, other: Operand) -> Term:
        other = self.operand(other)
        shape = broadcast_shapes(self.shape, other.shape)
        return self.net.emit(op, [self, other], torch.bool, shape)

    def __add__(self, other: Operand) -> Term:
        return self.combine("Or" if self.dtype == torch.bool else "Add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.combine("Sub", other)

    def __rsub__(self, other: Number) -> Term:
        return self.operand(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self.combine("And" if self.dtype == torch.bool else "Mul", other)

    def __truediv__(self, other: Operand) -> Term:
        """Integers are rounded toward zero."""
        return self.combine("Div", other)

    def __mod__(self, other: Operand) -> Term:
        return self.combine("Mod", other)

    def __neg__(self) -> Term:
        return self.apply("Neg")

    def __and__(self, other: Operand) -> Term:
        return self.combine("And" if self.dtype == torch.bool else "BitwiseAnd", other)

    def __or__(self, other: Operand) -> Term:
        return self.combine("Or" if self.dtype == torch.bool else "BitwiseOr", other)

    def __xor__(self, other: Operand) -> Term:
        return self.combine("Xor" if self.dtype == torch.bool else "BitwiseXor", other)

    def __invert__(self) -> Term:
        return self.apply("Not" if self.dtype == torch.bool else "BitwiseNot")

    def __lt__(self, other: Operand) -> Term:
        return self.compare("Less", other)

    def __le__(self, other: Operand) -> Term:
        return self.compare("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Term:
        return self.compare("Greater", other)

    def __ge__(self, other: Operand) -> Term:
        return self.compare("GreaterOrEqual", other)

    def equals(self, other: Operand) -> Term:
        return self.compare("Equal", other)

    def differs(self, other: Operand) -> Term:
        return ~self.equals(other)

    def maximum(self, other: Operand) -> Term:
        return self.combine("Max", other)

    def minimum(self, other: Operand) -> Term:
        return self.combine("Min", other)

    def where(self, condition: Term, other: Operand) -> Term:
        """This where the condition holds, and elsewhere `other`."""
        other = self.net.term(other, self.dtype)
        shape = broadcast_shapes(condition.shape, self.shape, other.shape)
        return self.net.emit("Where", [condition, self, other], self.dtype, shape)

    def fill(self, condition: Term, other: Operand) -> Term:
        """`other` where the condition holds, and elsewhere this."""
        return self.net.term(other, self.dtype).where(condition, self)

    def reshape(self, shape: Sequence[Size]) -> Term:
        if tuple(shape) == self.shape:
            return self
        target = list(shape)
        unknown = [axis for axis, size in enumerate(shape) if not self.net.sizes.knows(size)]
        if unknown:
            target[unknown[0]] = -1
        listed = self.net.integers(target)
        return self.net.emit("Reshape", [self, listed], self.dtype, shape, allowzero=1)

    def with_rank(self, rank: int) -> Term:
        """With leading axes of size 1, if it has fewer than `rank`."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def unsqueeze(self, axis: int) -> Term:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def along(self, axis: int, rank: int) -> Term:
        """A vector as a tensor of that rank, whose other sizes are 1."""
        return self.reshape(replaced([1] * rank, axis, self.count))

    def expand(self, shape: Sequence[Size]) -> Term:
        x = self.with_rank(len(shape))
        growth = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
        if all(size == 1 for size in growth):
            return x
        return self.net.emit("Expand", [x, self.net.integers(growth)], x.dtype, shape)

    def permute(self, order: Sequence[int]) -> Term:
        if list(order) == sorted(order):
            return self
        shape = [self.shape[axis] for axis in order]
        return self.net.emit("Transpose", [self], self.dtype, shape, perm=list(order))

    def swap(self, first: int, second: int) -> Term:
        swapped = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([swapped.get(axis, axis) for axis in range(self.rank)])

    def slice(self, axis: int, start: Size, end: Size, step: int, length: Size) -> Term:
        """Python's `start:end:step`, which the caller knows to have `length` elements."""
        lists = [self.net.integers([each]) for each in (start, end, axis, step)]
        shape = replaced(self.shape, axis, length)
        return self.net.emit("Slice", [self, *lists], self.dtype, shape)

    def narrow(self, axis: int, start: Size, length: Size) -> Term:
        """`start` is not negative."""
        if start == 0 and length == self.shape[axis]:
            return self
        return self.slice(axis, start, start + length, 1, length)

    def take(self, axis: int, indices: Term) -> Term:
        shape = replaced(self.shape, axis, *indices.shape)
        return self.net.emit("Gather", [self, indices], self.dtype, shape, axis=axis)

    def reduce(self, kind: str, axes: Sequence[int]) -> Term:
        """ONNX's "Reduce" + kind. The axes stay, with size 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        inputs = [self, self.net.integers(axes)]
        return self.net.emit("Reduce" + kind, inputs, self.dtype, shape, noop_with_empty_axes=1)


def concat(parts: Sequence[Term], axis: int) -> Term:
    first = parts[0]
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.net.emit("Concat", parts, first.dtype, shape, axis=axis)


def fixed(what: str, value: Any) -> Any:
    """A number, or a list of them, that must be known when the engine is built."""
    if isinstance(value, list | tuple):
        return [fixed(what, each) for each in value]
    if isinstance(value, sympy.Basic | Term):
        raise UnsupportedError(f"its {what} varies from call to call, and must be fixed")
    return value
