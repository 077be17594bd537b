"""The tensors that a compiled module holds itself, and new ones for a refit."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from burnish._errors import InputError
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


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(f'"{key}"' for key in keys[:3]) + more


def checked_state(source: Any, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
    if isinstance(source, torch.nn.Module):
        source = getattr(source, "_orig_mod", source).state_dict()
    if not isinstance(source, Mapping):
        raise InputError(f"refit takes a module or a state_dict, not a {type(source).__name__}")
    if unknown := [str(key) for key in source if key not in shapes]:
        near = difflib.get_close_matches(unknown[0], list(shapes), n=1)
        hint = f' (it has "{near[0]}")' if near else ""
        raise InputError(
            f"the compiled module has no weight {_listed(unknown)}{hint}; refit takes the same "
            "architecture, so merge an adapter into its base weights first"
        )
    for key, value in source.items():
        if tuple(getattr(value, "shape", ())) != shapes[key]:
            raise InputError(
                f'"{key}" has the shape {tuple(getattr(value, "shape", ()))}, but was compiled '
                f"with {shapes[key]}; compile the module again"
            )
    return source


def new_weights(recipe: Recipe, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    weights, missing = dict(recipe.fixed), []
    for name, keys in recipe.keys.items():
        given = [key for key in keys if key in state]
        if not given:
            missing.append(keys[0])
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
