"""One component of a pipeline, from its recorded calls to its engine."""

from __future__ import annotations

from collections.abc import Sequence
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
from burnish._torch.originals import detached_twin
from burnish._torch.pipelines.calls import Call, map_leaves
from burnish._torch.pipelines.interface import Interface, layout_of, weight_dtype
from burnish._torch.pipelines.recording import Recording
from burnish._torch.pipelines.rewrites import free_sizes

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


def _equal_sides(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Pairs of images, and an axis on which they agree. A ControlNet's dozen share a few sizes."""
    first: dict[tuple[int, int], int] = {}
    return [
        (index, first.setdefault((axis, tensor.shape[axis]), index), axis)
        for index, tensor in enumerate(tensors)
        if tensor.ndim >= 4
        for axis in range(2, tensor.ndim)
    ]


class _Flat(nn.Module):
    """Calls a component with one kind of call, given only its tensors."""

    def __init__(self, component: nn.Module, interface: Interface, call: dict[str, Any]) -> None:
        super().__init__()
        self.add_module(interface.attribute, component)
        self._attribute = interface.attribute
        self._paths = list(interface.dtypes)
        self._equal_sides = _equal_sides([Call.of(call).tensors[path] for path in self._paths])
        self._call = map_leaves(lambda _, leaf: "" if isinstance(leaf, Tensor) else leaf, call)

    def forward(self, *tensors: Tensor) -> Any:
        for index, other, axis in self._equal_sides:
            same = tensors[index].shape[axis] == tensors[other].shape[axis]
            torch._check(same)  # type: ignore[no-untyped-call]
        given = dict(zip(self._paths, tensors, strict=True))
        return getattr(self, self._attribute)(**map_leaves(given.get, self._call))


def _varying_axes(tensor: Tensor, batch: Dim | None, leads: bool) -> dict[int, Any]:
    """The batch, with an image's sides or a sequence's length. Export fixes those that cannot."""
    axes: dict[int, Any] = {0: batch or Dim.AUTO} if tensor.ndim else {}
    if tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point()):
        return axes | {1: Dim.AUTO}
    # Capture checks every set of sizes that may be 1, so further images must not add to them.
    side = Dim.AUTO if leads else Dim.AUTO(min=2)
    return axes | {axis: side for axis in range(2, tensor.ndim) if leads or tensor.shape[axis] > 1}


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
        twin = free_sizes(detached_twin(component))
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
        axes = [
            _varying_axes(x, batch if has_batch(i) else None, i == 0) for i, x in enumerate(example)
        ]
        return capture(self.module, example, {}, {"tensors": axes})

    def build(self, options: CompileOptions) -> CompiledModule:
        options = replace(options, shapes=self._profiles())
        with reporting(options.progress) as report:
            report(f"capturing {self.name}", 0, 1)
            built = build_module(self._capture, replace(options, progress=report))
        built._report_to(options.progress)
        return built
