"""For running a module on inputs that we made up, whose indices may be out of range.

On the CPU that raises an error. On a GPU it is a device-side assert, which ruins the process.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_DIM = {
    "gather", "index_add", "index_copy", "index_fill", "index_reduce", "index_select", "scatter",
    "scatter_add", "scatter_reduce",
}  # fmt: skip
_BY_AXIS = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
_TABLES = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}


def _bounds(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices of an ATen call, with its half-open range."""
    if name in _ALONG_DIM:
        size = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -size if name == "index_fill" else 0, size
    elif name in _TABLES:
        yield args[1], 0, len(args[0])
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, labels, _, _, ignored = args
        yield labels[labels != ignored], 0, scores.shape[min(1, scores.dim() - 1)]
    elif name in _BY_AXIS:
        axis = 0
        for index in args[1]:
            masks = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not masks:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.dim() if masks else 1


def check_range(indices: Tensor, low: int, high: int) -> None:
    if ((indices < low) | (indices >= high)).any():
        raise IndexError(f"an index is outside the range {low} to {high - 1}")


class CheckedIndices(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Raises on the host what a kernel would assert. Each check waits for the device."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches.

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func.namespace == "aten":
            name = func.overloadpacket.__name__.removesuffix("_")
            if name == "_assert_async" and not args[0]:
                raise RuntimeError("an assertion of the module failed")
            for bounds in _bounds(name, args):
                check_range(*bounds)
        return func(*args, **kwargs or {})
