"""The table's rows, and what a converter is told about the node that it converts."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx

from burnish._errors import UnsupportedError
from burnish._torch.aten.sizes import plain
from burnish._torch.aten.terms import Emitter, Shape, Term

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

Converter = TypeVar("Converter", bound=Callable[..., Any])

_rows: dict[object, Callable[..., Any]] = {}


def converts(*overloads: object) -> Callable[[Converter], Converter]:
    """Adds a converter for those overloads. A packet stands for all that have no row of their own.

    An operator that may not be registered yet is given by name, such as "torchvision::nms".

    The converter takes a `Call` and then the operator's positional arguments, with defaults filled
    in. Keyword-only arguments come if the node has them, except those that describe the result
    (dtype, device, layout...). Tensors are `Term`s, and symbolic numbers are sympy formulas.

    It returns a term, or a list with None for results that it lacks. Each is then cast and reshaped
    to what PyTorch gives. It raises `UnsupportedError` for arguments that it cannot convert.
    """

    def add(converter: Converter) -> Converter:
        _rows.update(dict.fromkeys(overloads, converter))
        return converter

    return add


def converter_for(target: object) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload):
        return _rows.get(target)
    return _rows.get(target) or _rows.get(target.overloadpacket) or _rows.get(target._name)


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


def example_of(node: fx.Node) -> Any:
    """The fake tensor, symbolic number or list of them that stands for a node's result."""
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def shape_of(example: torch.Tensor) -> Shape:
    return tuple(map(plain, example.shape))


@dataclasses.dataclass(frozen=True)
class Call:
    """One node being converted. `dtype` and `shape` are those of its first result."""

    net: Emitter
    node: fx.Node
    # What an earlier node of the graph has become.
    lookup: Callable[[fx.Node], Any]

    @property
    def examples(self) -> list[Any]:
        example = example_of(self.node)
        return list(example) if isinstance(example, list | tuple) else [example]

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.examples[0].dtype
        return dtype

    @property
    def shape(self) -> Shape:
        return shape_of(self.examples[0])

    def wants(self, index: int) -> bool:
        """Whether anything reads that one of several results."""
        return any(
            user.target is not operator.getitem or (user.args[1] == index and user.users)
            for user in self.node.users
        )

    def emit(self, op: str, /, *inputs: Term | None, **attributes: Any) -> Term:
        """The ONNX node that gives the first result."""
        return self.net.emit(op, inputs, self.dtype, self.shape, **attributes)
