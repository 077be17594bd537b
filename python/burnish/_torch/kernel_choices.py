"""Keeps PyTorch's choice of kernels out of what a trace assumes about sizes.

To predict a result's strides, PyTorch asks which kernel it would run: whether a length is a
multiple of 8, or a batch is under 16. Export records each answer as a condition on the inputs. An
engine runs none of those kernels, so such a condition would refuse sizes for nothing.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._meta_registrations


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            for size in value.shape if isinstance(value, torch.Tensor) else ():
                if isinstance(size, torch.SymInt):
                    with size.node.shape_env.suppress_guards():
                        return function(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def _equate(first: Any, second: Any) -> None:
    """Sizes that differ in the example, or are 1, broadcast or are grouped."""
    hints = {size.node.hint if isinstance(size, torch.SymInt) else size for size in (first, second)}
    if len(hints) == 1 and hints.isdisjoint((None, 1)):
        torch._check(first == second)  # type: ignore[no-untyped-call]


class _Attention:
    """Records only what attention itself needs of its operands."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __hash__(self) -> int:
        """An operator hashes as its implementation does, and is a key in many tables."""
        return hash(self._original)

    def __call__(self, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attn_mask")
        if query.is_nested:
            return self._original(query, key, value, *args, **kwargs)
        leading, rows, columns = query.shape[:-2], query.shape[-2], key.shape[-2]
        for actual, wanted in [
            (key.shape, (*leading, columns, query.shape[-1])),
            (value.shape[:-1], (*leading, columns)),
            (() if mask is None else mask.shape, (*leading, rows, columns)),
        ]:
            for pair in zip(reversed(actual), reversed(wanted), strict=False):
                _equate(*pair)
        return _unrecorded(self._original)(query, key, value, *args, **kwargs)


@contextlib.contextmanager
def ignoring_kernel_choices() -> Iterator[None]:
    """Every replacement acts on real tensors as the original does, so other threads may run."""
    replacements: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (torch._C, "_select_conv_backend", _unrecorded),
        (torch._C, "_conv_determine_backend_memory_format", _unrecorded),
        (torch.ops.aten.scaled_dot_product_attention.default, "_op", _Attention),
        # Pooling divides by a positive stride. The original asks whether there is a remainder.
        (torch._meta_registrations, "div_rtn", lambda original: operator.floordiv),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replace in replacements:
            if original := getattr(owner, name, None):
                stack.callback(setattr, owner, name, original)
                setattr(owner, name, replace(original))
        yield
