"""The shortest way from torch tensors into an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from burnish._core import Array
from burnish._engine import Engine
from burnish._errors import UnsupportedError
from burnish._frameworks import HOST

_borrow = Array._borrow


class Launcher:
    """`Engine.run` for tensors that are known to have the engine's types and device."""

    def __init__(self, engine: Engine, inputs: Sequence[str]) -> None:
        self.engine = engine
        self.inputs = tuple(inputs)
        types = {info.name: info.dtype for info in engine.inputs}
        self._ports = [(name, types[name]) for name in inputs]
        self._dtypes = {info.name: getattr(torch, info.dtype) for info in engine.outputs}
        self._device = torch.device(engine.device)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a compiled module cannot be pickled or deep-copied; use burnish.save_model and "
            "burnish.load_model"
        )

    def launch(self, *tensors: torch.Tensor) -> list[Any]:
        """Returns new tensors, and None for an output that overwrote its input."""
        engine, gpu, stream = self.engine, self.engine._gpu, 0
        if gpu != HOST:
            if tensors and torch._C._cuda_isCurrentStreamCapturing():
                return list(engine.run(dict(zip(self.inputs, tensors, strict=True))).values())
            stream = torch._C._cuda_getCurrentRawStream(gpu)
        dtypes, device = self._dtypes, self._device
        outputs: dict[str, Any] = dict.fromkeys(dtypes)

        def allocate(name: str, dtype: str, shape: list[int]) -> int:
            tensor = outputs[name] = torch.empty(shape, dtype=dtypes[name], device=device)
            return tensor.data_ptr()

        context = engine._take_context()
        try:
            for (name, dtype), x in zip(self._ports, tensors):  # noqa: B905
                view = _borrow(x.data_ptr(), dtype, x.shape, x.stride(), x.get_device(), False)
                context.bind(name, view)
            context.enqueue(stream, allocate)
        finally:
            engine._idle.append(context)
        return list(outputs.values())
