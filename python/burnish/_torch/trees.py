"""The structure around the tensors of an argument or a result."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

from burnish._errors import InputError

Kind = Literal["leaf", "constant", "sequence", "mapping", "object"]

_PLAIN = (
    int | float | complex | str | bytes | enum.Enum | np.generic | type
    | torch.dtype | torch.device | torch.layout | torch.memory_format | None
)  # fmt: skip
_DEEPEST = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """`value` is a constant's value, or a container's class. `keys` name its `children`."""

    kind: Kind
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    def build(self, leaves: Iterator[Any]) -> Any:
        kind, cls = self.kind, self.value
        if kind == "leaf":
            return next(leaves)
        if kind == "constant":
            return cls
        items = [next(leaves) if child is LEAF else child.build(leaves) for child in self.children]
        if kind == "sequence":
            return cls(*items) if hasattr(cls, "_fields") else cls(items)
        named = dict(zip(self.keys, items, strict=True))
        if kind == "mapping":
            if cls is dict:
                return named
            return cls(**named) if hasattr(cls, "__dataclass_fields__") else cls(named)
        # The attributes are those after construction, so __post_init__ must not run again.
        instance = cls.__new__(cls)
        for name, item in named.items():
            object.__setattr__(instance, name, item)
        return instance

    def collect(self, value: Any, name: str, leaves: list[torch.Tensor]) -> None:
        """Appends the tensors of a value, which must have this structure and these constants."""
        kind = self.kind
        if kind == "leaf":
            if not isinstance(value, torch.Tensor):
                raise self._mismatch(value, name)
            leaves.append(value)
        elif kind == "constant":
            if value is not self.value and not _equal(value, self.value):
                raise self._mismatch(value, name)
        else:
            for key, child, item in zip(self.keys, self.children, self._items(value, name)):  # noqa: B905
                if child is LEAF and isinstance(item, torch.Tensor):
                    leaves.append(item)
                else:
                    child.collect(item, f"{name}.{key}", leaves)

    def matches(self, value: Any) -> bool:
        try:
            self.collect(value, "", [])
        except InputError:
            return False
        return True

    def leaf_names(self, name: str) -> Iterator[str]:
        if self.kind == "leaf":
            yield name
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.leaf_names(f"{name}.{key}")

    def opaque_constants(self) -> Iterator[Any]:
        """Those that could hide a tensor."""
        if self.kind == "constant" and not isinstance(self.value, _PLAIN):
            yield self.value
        for child in self.children:
            yield from child.opaque_constants()

    def _items(self, value: Any, name: str) -> Any:
        if self.kind == "sequence":
            if isinstance(value, tuple | list | deque) and len(value) == len(self.keys):
                return value
            raise self._mismatch(value, name)
        if self.kind == "mapping":
            named = value if isinstance(value, Mapping) else None
        else:
            named = _attributes(value) if type(value).__name__ == self.value.__name__ else None
        if named is None or len(named) != len(self.keys) or any(k not in named for k in self.keys):
            raise self._mismatch(value, name)
        return [named[key] for key in self.keys]

    def _mismatch(self, value: Any, name: str) -> InputError:
        given = flatten(value, [])
        return InputError(
            f'"{name}" is {given}, but the module was compiled for {self}; everything but the '
            "tensors is fixed at compilation, so compile it again for this call"
        )

    def __str__(self) -> str:
        if self.kind == "leaf":
            return "a tensor"
        if self.kind == "constant":
            return repr(self.value)
        parts = len(self.keys) if self.kind == "sequence" else list(self.keys)
        return f"a {self.value.__name__} of {parts}"


LEAF = Tree("leaf")


def _equal(given: Any, fixed: Any) -> bool:
    if isinstance(fixed, np.ndarray):
        return type(given) is np.ndarray and np.array_equal(given, fixed)
    # 1, 1.0 and True are equal, and give results of different types.
    if type(given) is not type(fixed):
        return False
    return bool(given == fixed) or (isinstance(fixed, float) and given != given and fixed != fixed)


def _attributes(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def is_traced(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def flatten(
    value: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] = is_traced, depth: int = 0
) -> Tree:
    """Appends the value's leaves, and returns what is around them."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    if isinstance(value, _PLAIN) or (callable(value) and not dataclasses.is_dataclass(value)):
        return Tree("constant", value)
    if depth > _DEEPEST:
        raise InputError(f"a {type(value).__name__} contains itself; use plain containers")
    kind: Kind
    named: dict[Any, Any]
    cls: type = type(value)
    if isinstance(value, tuple | list | deque):
        kind, named = "sequence", dict(enumerate(value))
    elif isinstance(value, Mapping):
        kind, named = "mapping", dict(value)
        cls = dict if isinstance(value, defaultdict) else cls
    elif dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        kind, named = "object", _attributes(value)
    else:
        # A copy, so that a later change to the caller's array or set is noticed.
        return Tree("constant", copy.copy(value) if isinstance(value, np.ndarray | set) else value)
    children = tuple(flatten(item, leaves, is_leaf, depth + 1) for item in named.values())
    return Tree(kind, cls, tuple(named), children)
