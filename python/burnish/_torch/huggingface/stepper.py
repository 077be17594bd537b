"""Runs a step with its cache bound once, since binding every layer's costs more than the rest."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish import _core
from burnish._frameworks import HOST, TORCH
from burnish._torch.huggingface.cache import Buffers
from burnish._torch.launcher import Launcher
from burnish._torch.module import CompiledModule
from burnish._torch.plan import Plan

_MOST_SHAPES_REMEMBERED = 4096


class _KeepingLauncher(Launcher):
    """Its contexts remember their in-place inputs, without keeping them alive."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher.engine, launcher.inputs)
        self._states = {info.overwrites for info in self.engine.outputs}
        self._idle: list[tuple[_core.Context, dict[str, Callable[[], object]]]] = []

    def launch(self, *tensors: Tensor) -> list[Any]:
        gpu = self.engine._gpu
        if gpu != HOST and TORCH.is_capturing():
            return super().launch(*tensors)
        outputs: dict[str, Any] = dict.fromkeys(self._dtypes)

        def allocate(name: str, dtype: str, shape: list[int]) -> int:
            outputs[name] = torch.empty(shape, dtype=self._dtypes[name], device=self._device)
            return int(outputs[name].data_ptr())

        try:
            context, bound = self._idle.pop()
        except IndexError:
            context, bound = self.engine._take_context(), {}
        try:
            for name, tensor in zip(self.inputs, tensors, strict=True):
                if name not in bound or bound[name]() is not tensor:
                    context.bind(name, TORCH.borrow(tensor, 0)[0])
                    if name in self._states:
                        bound[name] = weakref.ref(tensor)
            context.enqueue(0 if gpu == HOST else TORCH.current_stream(gpu), allocate)
        finally:
            self._idle.append((context, bound))
        return list(outputs.values())


class Stepper:
    """Takes inputs that are on the step's device. A refit needs a new one."""

    def __init__(self, step: CompiledModule) -> None:
        self._step = step
        self._names: Sequence[str] = step._build.signature.leaf_names
        self._keeping = {
            plan: replace(plan, launchers=[_KeepingLauncher(each) for each in plan.launchers])
            for plan in step._build.plans
        }
        self._by_shapes: dict[tuple[Any, ...], Plan] = {}

    def __call__(self, inputs: Mapping[str, Tensor], buffers: Buffers) -> dict[str, Any]:
        named = {**inputs, **buffers.named}
        leaves = [named[name] for name in self._names]
        key = (buffers.capacity, *[(each.shape, each.dtype) for each in inputs.values()])
        plan = self._by_shapes.get(key)
        if plan is None:
            if len(self._by_shapes) >= _MOST_SHAPES_REMEMBERED:
                self._by_shapes.clear()
            plan = self._by_shapes[key] = self._keeping[self._step._plan_for(leaves)]
        fields: dict[str, Any] = plan.output.build(iter(plan.run(*leaves)))
        return fields
