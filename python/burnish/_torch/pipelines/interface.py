"""What is known of a compiled component besides its engine."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from burnish._errors import InputError


def weight_dtype(module: nn.Module) -> torch.dtype:
    weights = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    return getattr(module, "dtype", None) or next(weights, torch.float32)


def layout_of(module: nn.Module) -> str:
    """A digest of the parameters' names and shapes."""
    module = getattr(module, "_orig_mod", module)
    shapes = sorted((name, list(weight.shape)) for name, weight in module.named_parameters())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f'a stored pipeline names "{name}", which is not a type of torch\'s')
    return dtype


@dataclass(frozen=True)
class Interface:
    """The one kind of call that a component's engine serves, and the weights that it takes."""

    path: str
    #: The engine's tensors in order, by their paths among the call's arguments.
    dtypes: dict[str, torch.dtype]
    settings: dict[str, Any]
    #: That of the weights during the call. A pipeline may widen its VAE for the call alone.
    weight_dtype: torch.dtype
    layout: str

    @property
    def attribute(self) -> str:
        """The component's name inside the module that was compiled."""
        return self.path.rpartition(".")[2]

    def check(self, module: nn.Module) -> None:
        if layout_of(module) != self.layout:
            raise InputError(
                f'the given "{self.path}" has other parameters than the one that was compiled; use '
                "the same architecture, and call unload_lora_weights() after fuse_lora()"
            )

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "dtypes": [[path, _name(dtype)] for path, dtype in self.dtypes.items()],
            "weight_dtype": _name(self.weight_dtype),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Interface:
        dtypes = {path: _dtype(name) for path, name in fields["dtypes"]}
        weights = _dtype(fields["weight_dtype"])
        return cls(fields["path"], dtypes, fields["settings"], weights, fields["layout"])
