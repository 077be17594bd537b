"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from burnish._torch.aten.reductions import variance_and_mean
from burnish._torch.aten.sizes import Size
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Term, fixed, opmath

_TRAINING = "it is in training mode, and updates its running statistics; call eval()"


def _normalized(op: str, x: Term, axis: int, eps: float, *affine: Term | None) -> Term:
    weight, *bias = affine
    weight = weight or x.net.constant(1, x.dtype)
    return x.apply(op, weight, *bias, axis=axis, epsilon=float(fixed("epsilon", eps)))


def _statistics(x: Term, axes: Sequence[int], eps: float) -> list[Term]:
    variance, mean = variance_and_mean(x, axes)
    return [mean, (variance + eps).apply("Sqrt").apply("Reciprocal")]


@converts(aten.layer_norm)
def layer_norm(
    call: Call, x: Term, shape: Any, weight: Any, bias: Any, eps: float, *_: Any
) -> Term:
    return _normalized("LayerNormalization", x.to(call.dtype), -len(shape), eps, weight, bias)


@converts(aten.native_layer_norm)
def layer_norm_and_statistics(
    call: Call, x: Term, shape: Any, weight: Any, bias: Any, eps: float
) -> list[Term]:
    axes = range(x.rank - len(shape), x.rank)
    return [layer_norm(call, x, shape, weight, bias, eps), *_statistics(x, axes, eps)]


@converts(aten.rms_norm, aten._fused_rms_norm)
def rms_norm(call: Call, x: Term, shape: Any, weight: Term | None, eps: float | None) -> Term:
    eps = torch.finfo(opmath(x.dtype)).eps if eps is None else eps
    return _normalized("RMSNormalization", x, -len(shape), eps, weight)


def _per_channel(x: Term, weight: Term | None, bias: Term | None) -> list[Term]:
    """The scale and the shift, where ONNX demands both."""
    channels = x.shape[1:2]
    return [weight or x.net.full(channels, 1, x.dtype), bias or x.net.full(channels, 0, x.dtype)]


@converts(aten.group_norm)
def group_norm(
    call: Call, x: Term, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Term:
    x = x.to(call.dtype)
    attributes = {"num_groups": fixed("groups", groups), "epsilon": fixed("epsilon", eps)}
    return x.apply("GroupNormalization", *_per_channel(x, weight, bias), **attributes)


@converts(aten.native_group_norm)
def group_norm_and_statistics(
    call: Call,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Term]:
    y = group_norm(call, x, groups, weight, bias, eps)
    if not (call.wants(1) or call.wants(2)):
        return [y]
    grouped = x.reshape([batch, groups, fixed("number of channels", channels) // groups, area])
    return [y, *_statistics(grouped, [2, 3], eps)]


@converts(aten.batch_norm, aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
@converts(aten._native_batch_norm_legit_functional, aten._batch_norm_impl_index)
def batch_norm(
    call: Call,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    mean: Term | None,
    variance: Term | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Term:
    refuse_if(training and (mean or variance), _TRAINING)
    scale, shift = _per_channel(x, weight, bias)
    # In training mode the engine reads the running statistics only to update them.
    inputs = (scale, shift, mean or shift, variance or scale)
    epsilon = fixed("epsilon", eps)
    return x.apply("BatchNormalization", *inputs, epsilon=epsilon, training_mode=training)


@converts(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def batch_norm_in_inference(call: Call, x: Term, *arguments: Any) -> Term:
    weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm(call, x, weight, bias, mean, variance, False, momentum, eps)


@converts(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(call: Call, x: Term, weight: Any, bias: Any, *rest: Any) -> Term:
    return batch_norm(call, x, weight, bias, None, None, *rest)


@converts(aten.instance_norm)
def instance_norm(call: Call, x: Term, *arguments: Any) -> Term:
    weight, bias, mean, variance, own_statistics, momentum, eps, _ = arguments
    if not own_statistics:
        return batch_norm(call, x, weight, bias, mean, variance, False, momentum, eps)
    refuse_if(mean or variance, _TRAINING)
    epsilon = fixed("epsilon", eps)
    return x.apply("InstanceNormalization", *_per_channel(x, weight, bias), epsilon=epsilon)


@converts(aten._weight_norm, aten._weight_norm_interface)
def weight_norm(call: Call, direction: Term, length: Term, dim: int) -> Term:
    others = [axis for axis in range(direction.rank) if axis != dim]
    return direction * (length.widen() / direction.widen().reduce("L2", others))
