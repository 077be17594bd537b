"""The options of a compilation, once every other spelling has been resolved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish._arguments import Path, Ranges
from burnish._errors import DeviceError, InputError
from burnish._progress import Progress
from burnish._records import LiftedLayer


@dataclass(frozen=True)
class CompileOptions:
    """The fields up to `lifted_layers` are those of `burnish.build`. The others partition."""

    device: str | None = None
    precision: str | None = None
    layer_precisions: Mapping[str, str] | None = None
    shapes: Ranges | Sequence[Ranges] | None = None
    threads: int = 0
    optimization_level: int = 3
    workspace_limit: int = 1 << 30
    timing_cache: Path | None = None
    disabled_libraries: Sequence[str] = ()
    progress: Progress = True
    weights: str = "auto"
    memory_budget: int = 0
    tune_streams: int = 1
    quantize: str | None = None
    calibration: Any = None
    calibration_method: str = "mse"
    lifted_layers: Sequence[LiftedLayer] = ()
    min_block_size: int = 1
    torch_executed_ops: Sequence[str] = ()
    torch_executed_modules: Sequence[str] = ()
    require_full_compilation: bool = False
    dryrun: bool = False


def resolve_device(given: Any) -> torch.device:
    """Takes "auto", "cpu", "cuda", "gpu:1", an index or a torch.device."""
    name = f"cuda:{given}" if isinstance(given, int) else str(given).replace("gpu", "cuda")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f'the device is {given!r}; give "auto", "cpu", "cuda" or "cuda:N"')
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise DeviceError(f'there is no device "{name}": PyTorch sees {count} GPUs')
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
