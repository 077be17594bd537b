"""The buffers of fixed capacity behind the `DynamicCache` that a compiled model returns.

The cache's layers hold views of the filled part, so it is an ordinary one to transformers. A step
only appends. If the layers have been given other tensors since, as cropping does, those are copied
to new buffers, and so no view that was handed out ever changes.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from burnish._errors import InputError

_SMALLEST_CAPACITY = 32


class Slot(NamedTuple):
    """The sizes of one layer's keys or values, but for the batch and the length."""

    heads: int
    width: int
    dtype: str


def capacity_for(length: int) -> int:
    """Few capacities mean few shapes to plan. At most a quarter more than `length` is taken."""
    step = max(_SMALLEST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // step) * step


def numbered(stem: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{stem}{index}": tensor for index, tensor in enumerate(tensors)}


def tensors_of(cache: Any) -> list[Tensor]:
    """Each layer's keys and then its values."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def fill(cache: Any, tensors: Sequence[Tensor]) -> None:
    """The inverse of `tensors_of`, without the copy that `Cache.update` makes."""
    if [type(layer) for layer in cache.layers] != [DynamicLayer] * (len(tensors) // 2):
        cache.layers = [DynamicLayer() for _ in tensors[::2]]  # type: ignore[no-untyped-call]
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.keys, layer.values = keys, values
        if not layer.is_initialized:
            layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True


def check_kind(cache: object) -> None:
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
    if not (isinstance(cache, DynamicCache) and plain and not cache.offloading):
        raise InputError(
            f"past_key_values is a {type(cache).__name__} that the engine cannot update; pass a "
            "DynamicCache that is not offloaded, or leave out the cache and cache_implementation"
        )


class Buffers:
    """Keys and values of shape [batch, heads, capacity, width], of which `length` are filled."""

    def __init__(
        self, slots: Sequence[Slot], batch: int, capacity: int, device: torch.device
    ) -> None:
        self.slots, self.batch, self.capacity, self.length = slots, batch, capacity, 0
        # Attention that is spelled out multiplies the unfilled part by zero, so it must be finite.
        with torch.inference_mode(False):
            self._blocks = {
                slot: torch.zeros(
                    (count, batch, slot.heads, capacity, slot.width),
                    dtype=getattr(torch, slot.dtype),
                    device=device,
                )
                for slot, count in Counter(slots).items()
            }
        self.tensors = self._views(capacity)
        self.named = numbered("cache", self.tensors)
        self._shown: list[Tensor] = []

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a cache has no buffers, since pickling parts views from what they show."""
        return type(None), ()

    def _views(self, length: int) -> list[Tensor]:
        views = {
            slot: iter(block[..., :length, :].unbind()) for slot, block in self._blocks.items()
        }
        return [next(views[slot]) for slot in self.slots]

    @staticmethod
    def behind(cache: object) -> Buffers | None:
        """The buffers that `cache` shows, if it still does."""
        buffers: Buffers | None = getattr(cache, "_burnish_buffers", None)
        if buffers is None:
            return None
        held = tensors_of(cache)
        same = len(held) == len(buffers._shown) and all(map(operator.is_, held, buffers._shown))
        return buffers if same else None

    def show(self, cache: Any, length: int) -> None:
        self.length = length
        self._shown = self._views(length)
        fill(cache, self._shown)
        cache._burnish_buffers = self

    def copy_from(self, cache: Any) -> None:
        length, held = cache.get_seq_length(), tensors_of(cache)
        found = [None if each is None else (*each.shape[:2], *each.shape[3:]) for each in held]
        if found != [(self.batch, slot.heads, slot.width) for slot in self.slots]:
            raise InputError(
                f"past_key_values has {len(held) // 2} layers, the first of shape "
                f"{tuple(held[0].shape)}, which does not suit this model at a batch of "
                f"{self.batch}; pass the cache that it returned for the same rows"
            )
        for buffer, tensor in zip(self.tensors, held, strict=True):
            # A sliding layer has dropped what its window hides.
            buffer[:, :, length - tensor.shape[2] : length] = tensor.detach()
        self.length = length

    def reorder(self, rows: Tensor) -> None:
        """Beam search's step, which keeps the addresses that the engine is bound to."""
        for block in self._blocks.values():
            # In parts, so that the copy is small beside the cache.
            for part in block[..., : self.length, :].chunk(4):
                part.copy_(part.index_select(1, rows.to(part.device)))


def buffers_for(
    cache: Any, slots: Sequence[Slot], batch: int, length: int, room: int, device: torch.device
) -> Buffers:
    """Buffers that hold what `cache` does and fit `length`. New ones also fit `room`."""
    buffers = Buffers.behind(cache)
    if (
        buffers is not None
        and length <= buffers.capacity
        and (buffers.slots, buffers.batch, buffers.tensors[0].device) == (slots, batch, device)
    ):
        return buffers
    buffers = Buffers(slots, batch, capacity_for(max(length, room)), device)
    if cache.get_seq_length() > 0:
        buffers.copy_from(cache)
    return buffers
