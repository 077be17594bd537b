"""What takes a component's place in an optimized pipeline."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from burnish._engine import Engine
from burnish._errors import InputError
from burnish._torch.module import CompiledModule
from burnish._torch.originals import detached_twin
from burnish._torch.pipelines.calls import Call, Convention
from burnish._torch.pipelines.interface import Interface, weight_dtype
from burnish._torch.pipelines.rewrites import free_sizes
from burnish._torch.pipelines.twins import outline_of
from burnish._torch.report import Report

_log = logging.getLogger("burnish")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, Mapping):
        return type(value)(**{key: _cast(each, dtype) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_cast(each, dtype) for each in value)
    return value


class CompiledComponent(nn.Module):
    """Answers for a pipeline's component, whose weights and forward pass are in an engine."""

    _compiled: CompiledModule
    _outline: nn.Module

    def __init__(self, original: nn.Module, compiled: CompiledModule, interface: Interface) -> None:
        super().__init__()
        self.interface = interface
        self._convention = Convention(original)
        device = torch.device(compiled.device)
        # Not submodules: walking, moving or casting the pipeline must not reach them.
        vars(self).update(_compiled=compiled, _outline=outline_of(original))
        # Pipelines learn a component's type and device from its first parameter.
        self.placement = nn.Parameter(
            torch.empty(0, dtype=weight_dtype(original), device=device), requires_grad=False
        )
        self._place_outline()
        self.eval()

    def _place_outline(self) -> None:
        def place(weight: Tensor) -> Tensor:
            dtype = self.dtype if weight.is_floating_point() else None
            return weight.to(None if weight.is_meta else self.device, dtype)

        self._outline._apply(place)  # type: ignore[no-untyped-call]

    @property
    def dtype(self) -> torch.dtype:
        return self.placement.dtype

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def engines(self) -> list[Engine]:
        return list(self._compiled.engines)

    @property
    def report(self) -> Report:
        return self._compiled.report

    def extra_repr(self) -> str:
        return f"{type(self._outline).__name__} on {self.device}"

    def __getattr__(self, name: str) -> Any:
        if name == "placement" or name.startswith("_"):
            return super().__getattr__(name)
        value = getattr(self._outline, name)
        if callable(value) and not isinstance(value, nn.Module):
            raise AttributeError(
                f'"{self.interface.path}" is compiled, so {name}() would not reach its engine; '
                "use it on the original pipeline, and then refit or compile again"
            )
        return value

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f'"{self.interface.path}" is compiled, so its weights are in an engine; load these '
            "into the original pipeline, and then refit"
        )

    @contextmanager
    def cache_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Transformer pipelines open this around each call. An engine keeps no such cache."""
        yield

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(self.placement.data)
        if moved.device != self.device:
            raise InputError(
                f'"{self.interface.path}" is compiled for {self.device} and cannot move to '
                f"{moved.device}; use save_model, and give load_model that device"
            )
        if moved.dtype == self.dtype:
            return self
        built = self.interface.weight_dtype
        if moved.dtype.itemsize > built.itemsize:
            _log.warning(
                f'"{self.interface.path}" now takes and gives {moved.dtype}, but its engine still '
                f"computes as it was built, from {built}; from_pipe keeps that with dtype={built}"
            )
        self.placement.data = moved
        self._place_outline()
        return self

    def _explain(self, call: Call, differences: str) -> str:
        name = self.interface.path
        remedy = (
            "fuse the LoRA into the original pipeline with fuse_lora(lora_scale=...), and refit"
            if call.lora_scale() is not None
            else "compile with an example that makes such a call, or use the original "
            f"pipeline's {name}"
        )
        return f'"{name}" was not compiled for this call, which {differences}; {remedy}'

    def _run(self, tensors: list[Tensor]) -> Any:
        try:
            return self._compiled(*tensors)
        except InputError as error:
            paths = list(self.interface.dtypes)
            message = re.sub(r"tensors\.(\d+)", lambda match: paths[int(match[1])], str(error))
            raise InputError(f"{self.interface.path}: {message}") from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = self._convention.by_name(args, kwargs)
        call = Call.of(self._convention.for_engine(named))
        dtypes = self.interface.dtypes
        if call.tensors.keys() != dtypes.keys() or call.settings != self.interface.settings:
            differences = call.differences(list(dtypes), self.interface.settings)
            raise InputError(self._explain(call, differences))
        output = self._run([call.tensors[path].to(dtype) for path, dtype in dtypes.items()])
        if self.dtype != self.interface.weight_dtype:
            output = _cast(output, self.dtype)
        if self._convention.gives_hidden_states and not self._wants_hidden_states(named):
            output = type(output)(**{k: v for k, v in output.items() if k != "hidden_states"})
        return output.to_tuple() if named.get("return_dict") is False else output

    def _wants_hidden_states(self, named: Mapping[str, Any]) -> bool:
        wanted = named.get("output_hidden_states")
        return bool(self.config.output_hidden_states if wanted is None else wanted)

    def refit(self, module: nn.Module) -> None:
        """Takes the weights of `module`, which is like the component that was compiled."""
        self._prepare_refit(module)()

    def _prepare_refit(self, module: nn.Module) -> Callable[[], None]:
        """Does all that can fail. The function that it returns puts the new weights in force."""
        self.interface.check(module)
        source = detached_twin(module)
        if weight_dtype(source) != self.interface.weight_dtype:
            nn.Module.to(source, self.interface.weight_dtype)
        outline = outline_of(source)
        traced = nn.ModuleDict({self.interface.attribute: free_sizes(source)})
        build = self._compiled._refitted(traced)

        def adopt() -> None:
            self._compiled._adopt(build)
            vars(self)["_outline"] = outline
            self._place_outline()

        return adopt
