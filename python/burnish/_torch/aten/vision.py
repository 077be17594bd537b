"""torchvision's operators for detection."""

from __future__ import annotations

from typing import Any

import torch

from burnish._torch.aten.table import Call, converts, refuse_if
from burnish._torch.aten.terms import END, Term, fixed


@converts("torchvision::nms")
def suppress(call: Call, boxes: Term, scores: Term, overlap: float) -> Term:
    refuse_if(boxes.dtype == torch.float64, "it is not implemented for float64")
    net = call.net
    limits = [net.constant(END, torch.int64), net.term(overlap, torch.float32)]
    inputs = [boxes.with_rank(3), scores.with_rank(3), *limits]
    kept = net.emit("NonMaxSuppression", inputs, torch.int64, (*call.shape, 3))
    return kept.take(1, net.constant(2, torch.int64))


@converts("torchvision::roi_align")
def roi_align(call: Call, x: Term, regions: Term, *options: Any) -> Term:
    scale, height, width, samples, aligned = fixed("scale or size", options)
    images = regions.take(1, call.net.constant(0, torch.int64)).to(torch.int64)
    return call.emit(
        "RoiAlign",
        x,
        regions.narrow(1, 1, 4),
        images,
        spatial_scale=float(scale),
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@converts("torchvision::deform_conv2d")
def deformable_convolution(
    call: Call, x: Term, weight: Term, offsets: Term, mask: Term, bias: Term, *options: Any
) -> Term:
    *window, groups, offset_groups, uses_mask = fixed("stride or padding", options)
    return call.emit(
        "DeformConv",
        *(each.to(call.dtype) for each in (x, weight, offsets, bias)),
        mask.to(call.dtype) if uses_mask else None,
        strides=window[:2],
        pads=window[2:4] * 2,
        dilations=window[4:],
        group=groups,
        offset_group=offset_groups,
    )
