"""Interpolation and sampling on a grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from burnish._torch.aten.movement import repeat_elements
from burnish._torch.aten.sizes import Size, plain
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Term, fixed


def _scales(call: Call, x: Term, given: Sequence[Any]) -> list[float | None]:
    """Per spatial axis, the caller's factor if it is not simply the ratio of the sizes."""
    listed = given[0] if isinstance(given[0], list | tuple) else given
    if len(listed) != x.rank - 2:
        return [None] * (x.rank - 2)
    return [
        None if not scale or new == old or _is_ratio(scale, old, new) else scale
        for scale, old, new in zip(fixed("scale", listed), x.shape[2:], call.shape[2:], strict=True)
    ]


def _is_ratio(scale: float, old: Size, new: Size) -> bool:
    return scale == int(scale) or (isinstance(old, int) and old * scale == new)


def _whole_ratio(old: Size, new: Size) -> int | None:
    ratio = plain(new / old) if old != 0 else None
    return int(ratio) if isinstance(ratio, int | float) and ratio == int(ratio) else None


def nearest(offset: float, call: Call, x: Term, sizes: Any, *given: Any) -> Term:
    net = call.net
    for axis, scale in enumerate(_scales(call, x, given), 2):
        old, new = x.shape[axis], call.shape[axis]
        if scale is None and (times := _whole_ratio(old, new)):
            x = repeat_elements(x, axis, times)
            continue
        # PyTorch's float32 rounding decides between two neighbours.
        step = net.term(old, torch.float32) / new if scale is None else 1 / scale
        places = (net.iota(new).to(torch.float32) + offset) * step
        x = x.take(axis, places.to(torch.int64).minimum(old - 1))
    return x


def interpolate(
    mode: str, smooth: bool, call: Call, x: Term, sizes: Any, align_corners: bool, *given: Any
) -> Term:
    refuse_if(not x.dtype.is_floating_point, "interpolating integers is not implemented")
    refuse_if(smooth and align_corners, "antialias with align_corners is not implemented")
    scales = _scales(call, x, given)
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        "antialias": smooth,
        "exclude_outside": smooth,
        "cubic_coeff_a": -0.5 if smooth else -0.75,
    }
    if align_corners or not any(scales):
        target = call.net.integers(call.shape[2:])
        return call.emit("Resize", x, None, None, target, axes=range(2, x.rank), **attributes)
    for axis, scale in enumerate(scales, 2):
        old, new = x.shape[axis], call.shape[axis]
        inputs: list[Term | None] = [x, None, None, call.net.integers([new])]
        if scale is not None:
            refuse_if(
                not _rounds_alike(scale, old, new),
                f"the size that a scale of {scale} gives depends on rounding; pass `size` or "
                "recompute_scale_factor=True",
            )
            inputs[2:] = [call.net.constant([scale], torch.float32)]
        shape = (*call.shape[: axis + 1], *x.shape[axis + 1 :])
        x = call.net.emit("Resize", inputs, x.dtype, shape, axes=[axis], **attributes)
    return x


def _rounds_alike(scale: float, old: Size, new: Size) -> bool:
    """Whether the engine, which scales sizes in float32, comes to PyTorch's size."""
    if (scale * 256).is_integer():
        return True
    return isinstance(old, int) and math.floor(np.float32(old) * np.float32(scale)) == new


converts(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)(
    functools.partial(nearest, 0)
)
converts(
    aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d
)(functools.partial(nearest, 0.5))
converts(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)(
    functools.partial(interpolate, "linear", False)
)
converts(aten.upsample_bicubic2d)(functools.partial(interpolate, "cubic", False))
converts(aten._upsample_bilinear2d_aa)(functools.partial(interpolate, "linear", True))
converts(aten._upsample_bicubic2d_aa)(functools.partial(interpolate, "cubic", True))


@converts(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
def grid_sample(
    call: Call, x: Term, grid: Term, mode: int = 0, padding: int = 0, align_corners: bool = True
) -> Term:
    return call.emit(
        "GridSample",
        x.to(call.dtype),
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )


@converts(aten.affine_grid_generator)
def affine_grid(call: Call, theta: Term, sizes: Sequence[Size], align_corners: bool) -> Term:
    refuse_if(align_corners and 1 in sizes[2:], "align_corners on a size of 1 is not implemented")
    return call.emit("AffineGrid", theta, call.net.integers(sizes), align_corners=align_corners)
