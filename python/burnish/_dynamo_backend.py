"""Makes `torch.compile(backend="burnish")` work, without importing PyTorch before the user does."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAME = "burnish"
_REGISTRY = "torch._dynamo.backends.registry"


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    from burnish._torch.dynamo import compile_graph

    return compile_graph(graph, example_inputs, mode, options or {})


def _add_to(registry: Any) -> None:
    # If PyTorch has found the entry point, it registers that itself, and refuses a second one.
    if _NAME not in getattr(registry, "_BACKENDS", [_NAME]):
        registry.register_backend(backend, name=_NAME)


class _Watcher:
    """An import hook that finds nothing itself, and leaves once the registry has been imported."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _REGISTRY:
                _add_to(module)
                # A new list, since another thread may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register() -> None:
    if _REGISTRY in sys.modules:
        _add_to(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _Watcher())
