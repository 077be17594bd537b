"""One component of a pipeline, from its recorded calls to its engine."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from burnish._progress import reporting
from burnish._torch.capture import Capture, capture
from burnish._torch.compiler import build_module
from burnish._torch.module import CompiledModule
from burnish._torch.options import CompileOptions
from burnish._torch.pipelines.calls import Call, map_leaves
from burnish._torch.pipelines.interface import Interface, layout_of, weight_dtype
from burnish._torch.pipelines.recording import Recording
from burnish._torch.pipelines.rewrites import free_sizes
from burnish._torch.pipelines.twins import twin_of

_MOST_STATIC_PROFILES = 4


def obstacle(recording: Recording) -> str | None:
    """Why one engine cannot serve these calls."""
    if not recording.calls:
        return "the examples never call it"
    first, *others = map(Call.of, recording.calls)
    if reason := first.obstacle():
        return reason
    for call in others:
        if differences := call.differences(list(first.tensors), first.settings):
            return f"the examples call it in two ways: one call {differences}"
    return None


class _Flat(nn.Module):
    """Calls a component with one kind of call, given only its tensors."""

    def __init__(self, component: nn.Module, interface: Interface, call: dict[str, Any]) -> None:
        super().__init__()
        self.add_module(interface.attribute, component)
        self._attribute = interface.attribute
        self._paths = list(interface.dtypes)
        self._call = map_leaves(lambda _, leaf: "" if isinstance(leaf, Tensor) else leaf, call)

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self._paths, tensors, strict=True))
        return getattr(self, self._attribute)(**map_leaves(given.get, self._call))


def _varying_axes(tensor: Tensor, batch: Dim | None) -> dict[int, Any]:
    """The batch, with an image's sides or a sequence's length. Export fixes those that cannot."""
    is_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
    others = [1] if is_sequence else range(2, tensor.ndim)
    first = {0: batch or Dim.AUTO} if tensor.ndim else {}
    return first | dict.fromkeys(others, Dim.AUTO)


class Part:
    """A component as a function of tensors, which can be built at any number of precisions."""

    def __init__(self, name: str, component: nn.Module, recording: Recording, runs: int) -> None:
        self.name = name
        self.calls_per_image = recording.count / runs
        calls = [Call.of(each) for each in recording.calls]
        dtypes = {path: tensor.dtype for path, tensor in calls[0].tensors.items()}
        self.interface = Interface(
            name, dtypes, calls[0].settings, recording.weight_dtype, layout_of(component)
        )
        self.samples = [
            tuple(call.tensors[path].to(dtype) for path, dtype in dtypes.items()) for call in calls
        ]
        self.precisions_to_avoid: dict[str, str] = {}
        twin = free_sizes(twin_of(component))
        if weight_dtype(twin) != recording.weight_dtype:
            nn.Module.to(twin, recording.weight_dtype)
            if weight_dtype(component) == torch.float16:
                self.precisions_to_avoid["fp16"] = "the pipeline widens it, as it overflows FP16"
        self.module: nn.Module = _Flat(twin, self.interface, recording.calls[0]).eval()

    def _profiles(self) -> list[dict[str, tuple[int, ...]]]:
        """Fixed sizes get the best kernels, so the examples' come before the open profile."""
        shapes = dict.fromkeys(tuple(tuple(x.shape) for x in sample) for sample in self.samples)
        fixed = [{f"tensors.{i}": shape for i, shape in enumerate(each)} for each in shapes]
        return [*fixed[:_MOST_STATIC_PROFILES], {}]

    @cached_property
    def _capture(self) -> Capture:
        batch = Dim("batch")

        def has_batch(index: int) -> bool:
            return all(each[index].shape[:1] == each[0].shape[:1] for each in self.samples)

        example = self.samples[0]
        axes = [_varying_axes(x, batch if has_batch(i) else None) for i, x in enumerate(example)]
        return capture(self.module, example, {}, {"tensors": axes})

    def build(self, options: CompileOptions) -> CompiledModule:
        options = replace(options, shapes=self._profiles())
        with reporting(options.progress) as report:
            report(f"capturing {self.name}", 0, 1)
            built = build_module(self._capture, replace(options, progress=report))
        built._report_to(options.progress)
        return built
