"""Where a module's weights and a sample's tensors lie, and copies of them on another device."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from burnish._errors import InputError
from burnish._speedster.samples import Sample
from burnish._torch.originals import tensors_of, twin_of

# A forward pass may write to a buffer, but one above this size is a weight in all but name.
_MOST_CLONED_BYTES = 4 << 20


def home_of(module: nn.Module) -> str:
    """The device that holds most of the weights."""
    sizes: Counter[str] = Counter()
    for tensor in tensors_of(module):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"{type(module).__name__} has weights without values, which are lazy or on the "
                '"meta" device; load the whole model onto the CPU or one GPU first'
            )
        sizes[str(tensor.device)] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default="cpu")


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def twin_on(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy in eval mode. It shares the weights that are on `device`, and uploads the others."""

    def place(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().to(device, copy=tensor.nbytes <= _MOST_CLONED_BYTES)
        return nn.Parameter(tensor.detach().to(device), requires_grad=False)

    with torch.inference_mode(False):
        return twin_of(module, place)


def sample_on(sample: Sample, device: torch.device) -> Sample:
    """A copy, since a module may write to its inputs."""

    def place(value: Any) -> Tensor:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return tensor.to(device, copy=True)

    return sample.mapped(place)
