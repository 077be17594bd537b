"""Scaled dot-product attention, and the kernels that PyTorch lowers it to."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from burnish._torch.aten.movement import repeat_elements
from burnish._torch.aten.products import linear
from burnish._torch.aten.table import Call, aten, converts, example_of, refuse_if, shape_of
from burnish._torch.aten.terms import Shape, Term, fixed

_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.contiguous.default)


def _before_repeat(call: Call, node: Any) -> Term | None:
    """The keys or values, if the node only repeats each of their heads."""
    if not isinstance(node, fx.Node) or len(shape := shape_of(example_of(node))) != 4:
        return None
    source: Any = node.args[0] if node.args else None
    if node.target is aten.repeat_interleave.self_int:
        heads: Term = call.lookup(source)
        return heads if heads.rank == 4 and heads.shape[1] != shape[1] else None
    if node.target not in _RESHAPES:
        return None
    while source.target in _COPIES:
        source = source.args[0]
    if source.target is not aten.expand.default:
        return None
    single: Term = call.lookup(source.args[0])
    spread = shape_of(example_of(source))
    if len(spread) != 5 or (spread[0], spread[1] * spread[2], *spread[3:]) != shape:
        return None
    if single.shape != (*spread[:2], 1, *spread[3:]):
        return None
    return single.reshape((*spread[:2], *spread[3:]))


def _with_one_batch_axis(x: Term, batch: Shape) -> Term:
    x = x.with_rank(len(batch) + 3)
    return x.expand(batch + x.shape[-3:]).reshape((math.prod(batch), *x.shape[-3:]))


def _attend(
    call: Call, q: Term, k: Term, v: Term, mask: Term | None, p: float, causal: Any, scale: Any
) -> Term:
    refuse_if(fixed("dropout rate", p) > 0, "it has dropout; call eval()")
    shared = [_before_repeat(call, node) for node in call.node.args[1:3]]
    if len(shared) == 2 and shared[0] and shared[1] and shared[0].shape[1] == shared[1].shape[1]:
        k, v = shared[0], shared[1]
    shape = (1,) * (4 - len(call.shape)) + call.shape
    batch, heads = shape[:-3], shape[-3]
    q, k, v = (_with_one_batch_axis(x.to(call.dtype), batch) for x in (q, k, v))
    q = q.expand((q.shape[0], heads, *q.shape[2:]))
    if k.shape[1] != v.shape[1]:
        k, v = (repeat_elements(x, 1, fixed("heads", heads) // x.shape[1]) for x in (k, v))
    if mask is not None:
        mask = _with_one_batch_axis(mask, batch) if len(batch) > 1 else mask.with_rank(4)
        # ONNX pads a mask with too few keys, where PyTorch broadcasts it.
        mask = mask.expand((*mask.shape[:3], k.shape[2]))
    if scale is not None and not (isinstance(scale, int | float) and scale > 0):
        q, scale = q * scale, 1
    return call.net.emit(
        "Attention",
        [q, k, v, mask],
        call.dtype,
        (*q.shape[:3], v.shape[3]),
        is_causal=fixed("is_causal", causal),
        scale=None if scale is None else float(scale),
    )


@converts(aten.scaled_dot_product_attention)
def attention(call: Call, *arguments: Any, scale: Any = None, enable_gqa: bool = False) -> Term:
    q, k, v, mask, p, causal = arguments
    return _attend(call, q, k, v, mask, p, causal, scale)


@converts(aten._scaled_dot_product_flash_attention_for_cpu)
@converts(aten._scaled_dot_product_flash_attention.default)
def flash_attention(call: Call, *arguments: Any, attn_mask: Any = None, scale: Any = None) -> Term:
    q, k, v, p, causal = arguments[:5]
    # This kernel alone aligns the diagonal with the last key.
    on_gpu = call.node.target is aten._scaled_dot_product_flash_attention.default
    if on_gpu and causal and q.shape[2] != k.shape[2]:
        rows = call.net.iota(q.shape[2]).unsqueeze(1) + (k.shape[2] - q.shape[2])
        attn_mask, causal = call.net.iota(k.shape[2]) <= rows, False
    return _attend(call, q, k, v, attn_mask, p, causal, scale)


@converts(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def biased_attention(call: Call, *arguments: Any, scale: Any = None) -> Term:
    q, k, v, bias, _, p, causal = arguments[:7]
    return _attend(call, q, k, v, bias, p, causal, scale)


@converts(aten._native_multi_head_attention)
def multi_head_attention(call: Call, q: Term, k: Term, v: Term, *arguments: Any) -> Term:
    """nn.MultiheadAttention's fast path."""
    width, heads, weight, bias, out_weight, out_bias, hidden, *_, mask_type = arguments
    split = []
    for part, x in enumerate((q, k, v)):
        y = linear(call, x, *(each.narrow(0, part * width, width) for each in (weight, bias)))
        split.append(y.reshape((*x.shape[:2], heads, width // heads)).swap(1, 2))
    mask = hidden and ~hidden.to(torch.bool)
    if mask_type == 1:
        mask = mask.reshape((mask.shape[0], 1, 1, mask.shape[1]))
    y = split[0].apply("Attention", *split[1:], mask).swap(1, 2).reshape(q.shape)
    return linear(call, y, out_weight, out_bias)


@converts(aten._transformer_encoder_layer_fwd)
def encoder_layer(call: Call, x: Term, *arguments: Any) -> Term:
    """nn.TransformerEncoderLayer's fast path."""
    gelu, norm_first, eps = arguments[6:9]
    norms, weights, mask = arguments[9:13], arguments[13:17], arguments[17:]

    def attend(x: Term) -> Term:
        return multi_head_attention(call, x, x, x, *arguments[:6], *mask)

    def feed_forward(x: Term) -> Term:
        inner = linear(call, x, *weights[:2]).apply("Gelu" if gelu else "Relu")
        return linear(call, inner, *weights[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(x.apply("LayerNormalization", *norm, epsilon=eps))
        else:
            x = (x + block(x)).apply("LayerNormalization", *norm, epsilon=eps)
    return x
