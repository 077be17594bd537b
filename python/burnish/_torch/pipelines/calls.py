"""One spelling for the many ways in which pipelines and schedulers call a component."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish._errors import InputError

Arguments = dict[str, Any]

_PLAIN = bool | int | float | str


def map_leaves(change: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """Rebuilds nested arguments. `change` gets each leaf with a path such as "residuals.0"."""
    prefix = f"{path}." if path else ""
    if isinstance(value, dict):
        return {key: map_leaves(change, each, f"{prefix}{key}") for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(change, each, f"{prefix}{i}") for i, each in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return None if value is None else change(path, value)


def _is_lora_scale(path: str) -> bool:
    return path.endswith("attention_kwargs.scale")


@dataclass(frozen=True)
class Call:
    """A call's tensors and its other values, each by path."""

    tensors: dict[str, Tensor]
    settings: dict[str, Any]

    @classmethod
    def of(cls, arguments: Arguments) -> Call:
        call = cls({}, {})

        def add(path: str, leaf: Any) -> None:
            if isinstance(leaf, Tensor):
                call.tensors[path] = leaf
            elif not (_is_lora_scale(path) and leaf == 1):
                call.settings[path] = leaf

        map_leaves(add, arguments)
        return call

    def obstacle(self) -> str | None:
        """Why no engine can be built from this call."""
        for path, value in self.settings.items():
            if not isinstance(value, _PLAIN):
                return f'its argument "{path}" is a {type(value).__name__}, not a tensor or number'
        return None

    def lora_scale(self) -> float | None:
        return next((value for path, value in self.settings.items() if _is_lora_scale(path)), None)

    def differences(self, paths: Sequence[str], settings: Mapping[str, Any]) -> str:
        """How this call departs from one with those tensors and settings, or "" if in no way."""
        given, known = self.tensors.keys() | self.settings.keys(), {*paths, *settings}

        def names(of: set[str]) -> str:
            return ", ".join(sorted({path.rstrip("0123456789").rstrip(".") for path in of}))

        found = [f"adds {names(given - known)}"] if given - known else []
        if known - given:
            found.append(f"lacks {names(known - given)}")
        for path in sorted(given & known):
            now, before = self.settings.get(path, "a tensor"), settings.get(path, "a tensor")
            if not isinstance(now, _PLAIN) or now != before:
                found.append(f"sets {path} to {now} instead of {before}")
        return " and ".join(found)


def _timesteps(timestep: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    """One for each sample, on the samples' device, without waiting for that device."""
    if isinstance(timestep, Tensor) and (timestep.device.type != "cpu" or timestep.numel() > 1):
        spread = timestep.expand(len(like)) if timestep.numel() == 1 else timestep
        return like.new_empty(spread.shape, dtype=dtype).copy_(spread)
    return like.new_full((len(like),), float(timestep), dtype=dtype)


class Convention:
    """Turns any call of one module into the arguments that its engine is built for."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._owner = type(module).__name__
        # Whether a call wants them depends on `clip_skip`, and CLIP's are small.
        self.gives_hidden_states = self._owner.startswith("CLIPText")
        # FP16 would keep three digits of a timestep. An engine never narrows arithmetic on FP32.
        learned = isinstance(getattr(module, "time_proj", None), nn.Embedding)
        self._timestep_type = torch.int64 if learned else torch.float32

    def _is_default(self, name: str, value: Any) -> bool:
        default = self._defaults.get(name)
        return value is default or (isinstance(value, _PLAIN) and value == default)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        if len(args) > len(self._positional):
            raise InputError(
                f"{self._owner} takes {len(self._positional)} positional arguments, not {len(args)}"
            )
        return dict(**dict(zip(self._positional, args, strict=False)), **kwargs)

    def for_engine(self, named: Arguments) -> Arguments:
        arguments = {
            name: value
            for name, value in named.items()
            if name != "return_dict" and not self._is_default(name, value)
        }
        if self.gives_hidden_states:
            arguments["output_hidden_states"] = True
        sample = arguments.get(self._positional[0]) if self._positional else None
        if "timestep" in arguments and isinstance(sample, Tensor):
            arguments["timestep"] = _timesteps(arguments["timestep"], sample, self._timestep_type)
        return arguments
