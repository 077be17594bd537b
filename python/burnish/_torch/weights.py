"""The tensors that a compiled module holds itself, and new ones for a refit."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from burnish._errors import InputError
from burnish._torch.originals import attributes_of, unlisted_tensors
from burnish._torch.plan import Recipe


class Keeper:
    """Takes a tensor into a compiled module's care, once, however many plans use it."""

    def __init__(self, copies: bool, shares_state: bool) -> None:
        self._copies, self._shares_state = copies, shares_state
        self._kept: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(self, tensor: torch.Tensor, device: torch.device, is_state: bool) -> torch.Tensor:
        """State is copied, because a call changes it and the user's module must not change."""
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
        if key not in self._kept:
            copy = not self._shares_state if is_state else self._copies
            with torch.inference_mode(False):
                self._kept[key] = tensor, tensor.to(device, copy=copy)
        return self._kept[key][1]


def retained(tensors: Mapping[str, torch.Tensor], policy: str) -> dict[str, torch.Tensor]:
    """For a later refit. The caller may change or free what was to be copied."""
    return {name: x.clone() if policy == "copy" else x for name, x in tensors.items()}


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(f'"{key}"' for key in keys[:3]) + more


def _shapes(tensors: Mapping[str, Any]) -> dict[str, list[int]]:
    return {key: list(getattr(value, "shape", ())) for key, value in tensors.items()}


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(k, str) and isinstance(v, int | float) for k, v in value.items())
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float | str) for item in value)
    return isinstance(value, int | float)


def _settings(module: nn.Module) -> dict[str, str]:
    found = attributes_of(module).items()
    return {path: json.dumps(value) for path, value in found if _is_setting(value)}


@dataclass(frozen=True)
class Architecture:
    """What the source of a refit must have in common with the module that was compiled.

    Attributes:
        listed: The shapes in its state_dict.
        unlisted: The shapes of the other tensors that it reads, by path.
        settings: Its numbers and flags, such as an adapter's scale, which a trace builds in.
    """

    listed: Mapping[str, Sequence[int]]
    unlisted: Mapping[str, Sequence[int]]
    settings: Mapping[str, str]

    @staticmethod
    def of(
        module: nn.Module, read: Collection[str] | None = None, assigned: Collection[str] = ()
    ) -> Architecture:
        """`read` has the tensors that matter, if that is known. Calls change those `assigned`."""
        unlisted = _shapes(unlisted_tensors(module))
        return Architecture(
            _shapes(module.state_dict(keep_vars=True)),
            {path: shape for path, shape in unlisted.items() if read is None or path in read},
            {path: text for path, text in _settings(module).items() if path not in assigned},
        )

    def checked_state(self, source: Any) -> Mapping[str, Any]:
        if isinstance(source, nn.Module):
            source = self._state_of(getattr(source, "_orig_mod", source))
        if not isinstance(source, Mapping):
            raise InputError(f"refit takes a module or a state_dict, not a {type(source).__name__}")
        self._check_shapes(source)
        return source

    def _check_shapes(self, state: Mapping[str, Any]) -> None:
        shapes = {**self.listed, **self.unlisted}
        if unknown := [str(key) for key in state if key not in shapes]:
            near = difflib.get_close_matches(unknown[0], list(shapes), n=1)
            hint = f' (it has "{near[0]}")' if near else ""
            raise InputError(
                f"the compiled module has no weight {_listed(unknown)}{hint}; refit takes the same "
                "architecture, so merge an adapter into its base weights first"
            )
        for key, shape in _shapes(state).items():
            if shape != shapes[key]:
                raise InputError(
                    f'"{key}" has the shape {tuple(shape)}, but was compiled with '
                    f"{tuple(shapes[key])}; compile the module again"
                )

    def _state_of(self, module: nn.Module) -> dict[str, Any]:
        state = module.state_dict()
        self._check_shapes(state)
        remedy = "compile the module again, or pass its state_dict() if that makes no difference"
        for path, text in _settings(module).items():
            if self.settings.get(path, text) != text:
                raise InputError(
                    f'"{path}" is {text}, but was compiled as {self.settings[path]}, and refit '
                    f"changes only tensors; {remedy}"
                )
        others = unlisted_tensors(module)
        if missing := [path for path in self.unlisted if path not in others]:
            raise InputError(f"the module has no tensor {_listed(missing)}; {remedy}")
        return state | {path: others[path] for path in self.unlisted}


def new_weights(recipe: Recipe, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those that `state` gives. It may leave out the ones that no state_dict has."""
    weights, missing = {}, []
    for name, keys in recipe.keys.items():
        given = [key for key in keys if key in state]
        if not given:
            missing += [] if name in recipe.unlisted else [keys[0]]
            continue
        first, *others = (state[key] for key in given)
        if not all(isinstance(x, torch.Tensor) and not x.is_meta for x in (first, *others)):
            raise InputError(f'"{given[0]}" must be a tensor with values')
        if any(x.data_ptr() != first.data_ptr() and not x.equal(first) for x in others):
            raise InputError(f"{_listed(given)} were one tensor when compiled, and now differ")
        weights[name] = first.detach().to(recipe.dtypes[name])
    if missing:
        raise InputError(f"refit needs every weight, and {_listed(missing)} is missing")
    return weights
