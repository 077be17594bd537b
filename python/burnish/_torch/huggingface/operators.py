"""The two operators of a cache of fixed capacity: in PyTorch, and as rows of the table."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from burnish._torch.aten import Call, Term, converts
from burnish._torch.checked_indices import check_range


@torch.library.custom_op("burnish::write_cache", mutates_args=())
def write_cache(cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """`cache` [batch, heads, capacity, width], with each row of `new` written from its start."""
    places = starts[:, None] + torch.arange(new.shape[2], device=new.device)
    check_range(places, 0, cache.shape[2])
    return cache.scatter(2, places[:, None, :, None].expand_as(new), new.to(cache.dtype))


@write_cache.register_fake
def _written(cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    return cache.new_empty(cache.shape)


@torch.library.custom_op("burnish::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    counts: Tensor,
    causal: bool,
    scale: float,
) -> Tensor:
    """Attention over each row's first `counts` keys, of which the queries are the last."""
    length, device = query.shape[2], query.device
    after = torch.arange(length - 1, -1, -1, device=device)[:, None] if causal else 0
    seen = torch.arange(keys.shape[2], device=device) < counts[:, None, None, None] - after
    keys, values = keys.to(query.dtype), values.to(query.dtype)
    if mask is not None:
        seen = seen & mask if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
    return functional.scaled_dot_product_attention(
        query, keys, values, seen, scale=scale, enable_gqa=query.shape[1] != keys.shape[1]
    ).contiguous()


@cached_attention.register_fake
def _attended(query: Tensor, keys: Tensor, values: Tensor, *rest: object) -> Tensor:
    return query.new_empty((*query.shape[:3], values.shape[3]))


@converts(torch.ops.burnish.write_cache.default)
def _convert_write(call: Call, cache: Term, new: Term, starts: Term) -> Term:
    return call.emit("TensorScatter", cache, new.to(cache.dtype), starts, axis=2)


@converts(torch.ops.burnish.cached_attention.default)
def _convert_attention(
    call: Call,
    query: Term,
    keys: Term,
    values: Term,
    mask: Term | None,
    counts: Term,
    causal: bool,
    scale: float,
) -> Term:
    operands = (query.to(keys.dtype), keys, values, mask, None, None, counts)
    return call.net.emit(
        "Attention", operands, keys.dtype, call.shape, is_causal=int(causal), scale=scale
    )
