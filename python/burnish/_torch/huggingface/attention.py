"""The attention implementation and the cache that a model is traced with.

With them its graph writes keys and values into buffers of fixed capacity, and reads only the
filled part. A written buffer carries its count of keys as an attribute, and a plainly causal mask
its padding. Both only save work: a model that derives other tensors from them is still right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.cache_utils import Cache, DynamicLayer

from burnish._torch.huggingface.operators import cached_attention, write_cache

NAME = "burnish_sdpa"


class _TracedLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, start: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.is_initialized = keys, values, True
        self._start, self._capacity = start, keys.shape[2]
        self._exact = not isinstance(start, Tensor)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        batch, _, length, _ = key_states.shape
        if self._exact:
            starts = torch.full((batch,), self._start, dtype=torch.long, device=key_states.device)
        else:
            starts = self._start.expand(batch)
        self.keys = keys = write_cache(self.keys, key_states, starts)
        self.values = values = write_cache(self.values, value_states, starts)
        if self._exact:
            filled = torch.arange(self._start + length, device=keys.device)
            return keys.index_select(2, filled), values.index_select(2, filled)
        keys._burnish_counts = starts + length
        return keys, values

    def get_seq_length(self) -> Any:
        return self._start

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (self._start + query_length if self._exact else self._capacity), 0


def traced_cache(buffers: Sequence[Tensor], start: Any) -> Cache:
    """Acts as a `StaticCache` if `start` is a tensor, and as a `DynamicCache` if it is a size."""
    pairs = zip(buffers[::2], buffers[1::2], strict=True)
    return Cache(layers=[_TracedLayer(keys, values, start) for keys, values in pairs])


def _mask(**arguments: Any) -> Tensor | None:
    padding, function = arguments.get("attention_mask"), arguments.get("mask_function")
    hides_nothing = padding is None and function is masking_utils.bidirectional_mask_function
    if hides_nothing and arguments.get("allow_is_bidirectional_skip"):
        return None
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask: Any = masking_utils.sdpa_mask(**arguments)
    if padding is not None and function is masking_utils.causal_mask_function:
        mask._burnish_padding = padding
    return mask  # type: ignore[no-any-return]


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return bias + mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    """What transformers' "sdpa" computes, without its branches on the length or copies of heads."""
    mask, counts = attention_mask, getattr(key, "_burnish_counts", None)
    causal = mask is None and (
        getattr(module, "is_causal", True) if is_causal is None else is_causal
    )
    if counts is not None and hasattr(mask, "_burnish_padding"):
        mask, causal = vars(mask)["_burnish_padding"][:, None, None, :], True
    if position_bias is not None:
        if causal and counts is None:
            mask, causal = torch.ones_like(position_bias, dtype=torch.bool).tril(), False
        mask = _with_bias(mask, position_bias)
    if counts is None:
        grouped = query.shape[1] != key.shape[1]
        result = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=bool(causal), scale=scaling, enable_gqa=grouped
        )
    else:
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        result = cached_attention(query, key, value, mask, counts, bool(causal), float(scale))
    # `contiguous` would ask whether the length is 1.
    return result.transpose(1, 2).clone(memory_format=torch.contiguous_format), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
