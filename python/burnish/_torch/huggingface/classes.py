"""Names classes in a stored model, and finds them again without importing a stranger's code."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from burnish._errors import InputError


def lineage(kind: type, base: type) -> list[str]:
    """The names of `kind` and of its ancestors, as far as `base`."""
    ancestors = [each for each in kind.__mro__ if issubclass(each, base)]
    return [f"{each.__module__}:{each.__qualname__}" for each in ancestors]


def find(names: Sequence[str], base: type) -> Any:
    """The first of a lineage that is in transformers, or that the program has imported."""
    for name in names:
        module, _, attribute = name.partition(":")
        try:
            ours = module.startswith("transformers.") and "__" not in module
            kind = getattr(
                importlib.import_module(module) if ours else sys.modules[module], attribute
            )
        except (ImportError, KeyError, AttributeError):
            continue
        usable = isinstance(kind, type) and issubclass(kind, base)
        if usable and (kind is not base or len(names) == 1):
            return kind
    raise InputError(f"the model needs the class {names[0]}; import its module before loading")
