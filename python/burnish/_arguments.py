"""Checks the Python types of arguments. The library checks their values."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from burnish._errors import InputError
from burnish._records import Shape, ShapeRange

Path = str | os.PathLike[str]
Ranges = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {value!r}")
    return value


def texts(what: str, value: object) -> list[str]:
    """One string counts as a list of one."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [text(f"each of {what}", item) for item in items]


def path(what: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a path, not {type(value).__name__}")
    return value


def count(what: str, value: Any, bits: int = 31) -> int:
    if not hasattr(value, "__index__") or not 0 <= value < 2**bits:
        raise InputError(f"{what} must be an integer from 0 to {2**bits - 1}, not {value!r}")
    return operator.index(value)


def by_name(what: str, value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dict by name, not {type(value).__name__}")
    return {text(f"each key of {what}", name): item for name, item in value.items()}


def texts_by_name(what: str, value: object) -> dict[str, str]:
    return {name: text(f'{what}["{name}"]', item) for name, item in by_name(what, value).items()}


def shape(what: str, value: object) -> Shape:
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise InputError(f"{what} must be a shape such as (1, 3, 224, 224), not {value!r}")
    return tuple(count(f"each size of {what}", size, bits=63) for size in value)


def _shape_range(what: str, value: object) -> ShapeRange:
    if isinstance(value, tuple | list) and any(isinstance(part, Sequence) for part in value):
        if len(value) != 3:
            raise InputError(f"{what} must be one shape, or three as (min, opt, max)")
        return ShapeRange(*(shape(what, part) for part in value))
    fixed = shape(what, value)
    return ShapeRange(fixed, fixed, fixed)


def profiles(shapes: Ranges | Sequence[Ranges] | None) -> list[dict[str, ShapeRange]]:
    if shapes is None:
        return []
    return [
        {
            name: _shape_range(f'shapes["{name}"]', value)
            for name, value in by_name("shapes", profile).items()
        }
        for profile in (shapes if isinstance(shapes, list | tuple) else [shapes])
    ]
