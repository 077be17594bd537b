"""An engine as the PyTorch code around it calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from burnish._engine import Engine
from burnish._errors import UnsupportedError
from burnish._frameworks import TORCH, borrow
from burnish._torch_call import torch_call


class Launcher:
    """`Engine.run` for tensors that are known to have the engine's types and device."""

    # Whether a module may use `call` in place of `launch`.
    has_shortcut = True

    def __init__(self, engine: Engine, inputs: Sequence[str]) -> None:
        self.engine = engine
        self.inputs = tuple(inputs)
        self.call = torch_call(engine, self.inputs)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a compiled module cannot be pickled; use burnish.save_model and burnish.load_model"
        )

    def launch(self, *tensors: torch.Tensor) -> list[Any]:
        """Returns new tensors, and None for an output that overwrote its input."""
        outputs = self.call.attempt(tensors)
        if outputs is not None:
            return outputs
        arrays = {name: borrow(name, x) for name, x in zip(self.inputs, tensors, strict=True)}
        made = self.engine._run_in_place(arrays, TORCH)
        return [made.get(name) for name in self.engine._output_names]
