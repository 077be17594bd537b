"""Reads a call as a transformers model does, and refuses what an engine was not built for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from burnish._errors import InputError
from burnish._torch.inputs import Input

Arguments = dict[str, Any]

RECORDED = {"output_attentions": "attentions", "output_hidden_states": "hidden_states"}
_IN_CONFIG = (*RECORDED, "output_router_logits")


def defaults_of(kind: Any) -> dict[str, Any]:
    """The named parameters of a model class's `forward`, in order."""
    return _defaults(kind.forward)


@functools.cache
def _defaults(method: Callable[..., Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(method).parameters.values()
    return {
        each.name: None if each.default is each.empty else each.default
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def by_name(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Names every argument, and leaves out those that are None. A tokenizer's output is spread."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        named = dict(args[0])
    else:
        names = defaults_of(kind)
        if len(args) > len(names):
            raise InputError(f"{kind.__name__} takes {len(names)} arguments, not {len(args)}")
        named = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if named.get(name) is not None:
            raise InputError(f'the argument "{name}" is given twice')
        named[name] = value
    if "cache_position" not in defaults_of(kind):
        named.pop("cache_position", None)  # Older decoding loops pass it, and models ignore it.
    return {name: value for name, value in named.items() if value is not None}


def is_setting(value: object) -> bool:
    """Whether an argument is fixed at capture, as against fed to the engine."""
    if isinstance(value, list | tuple):
        return all(map(is_setting, value))
    return isinstance(value, bool | int | float | str)


def with_config_defaults(arguments: Arguments, config: Any) -> Arguments:
    stored = vars(config)
    asked = [name for name in _IN_CONFIG if stored.get(name) or stored.get(f"_{name}")]
    return dict.fromkeys(asked, True) | arguments


def not_built_for(name: str, value: object) -> InputError:
    if name == "labels":
        return InputError(
            'the model was not compiled for the argument "labels"; leave it out and compute the '
            "loss from the logits, or give burnish.compile an example that has labels"
        )
    what = f"{name}={value!r}" if is_setting(value) else f'the argument "{name}"'
    return InputError(
        f"the model was not compiled for {what}; compile it with that among the example inputs"
    )


def check_settings(given: Arguments, fixed: Arguments, defaults: Arguments) -> tuple[str, ...]:
    """Returns the endings of the output fields that the engine makes but this call did not ask for.

    `given` holds the arguments that are not inputs of the engine.
    """
    unwanted = []
    for name in given.keys() | fixed.keys():
        default = defaults.get(name)
        value, built = given.get(name, default), fixed.get(name, default)
        if value is not None and not is_setting(value):
            raise not_built_for(name, value)
        if name in RECORDED and not value:
            unwanted += [RECORDED[name]] if built else []
        elif (list(value) if isinstance(value, tuple) else value) != built:
            if value is None:
                raise InputError(f"the model was compiled for {name}={built!r}; pass that too")
            if not (value is False and built is None and name.startswith(("output_", "return_"))):
                raise not_built_for(name, value)
    return tuple(unwanted)


def refuse_packing(arguments: Arguments) -> None:
    """With no mask and no cache, a decoder takes a jump in the positions for a new sequence."""
    positions = arguments.get("position_ids")
    unmasked = isinstance(positions, torch.Tensor) and "attention_mask" not in arguments
    if unmasked and (arguments["position_ids"].diff() != 1).any():
        raise InputError(
            "position_ids packs several sequences into a row, which the model was not compiled "
            "for; give each its own row, or pass an attention_mask if they are one sequence"
        )


def without(fields: Arguments, endings: tuple[str, ...]) -> Arguments:
    return {name: value for name, value in fields.items() if not name.endswith(endings)}


def _not_a_tensor(name: str, value: object) -> InputError:
    return InputError(
        f'"{name}" is a {type(value).__name__}; pass a tensor, as return_tensors="pt" gives'
    )


def take_tensor(
    arguments: Arguments, name: str, dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    """Removes an argument. Ids and masks may be of any type that the model itself would take."""
    value = arguments.pop(name, None)
    if value is None:
        raise InputError(f'"{name}" is missing; the model was compiled with it')
    if not isinstance(value, torch.Tensor):
        raise _not_a_tensor(name, value)
    exact = not (dtype.is_floating_point or value.is_floating_point()) or name.endswith("mask")
    return value.to(device, dtype if exact else None)


@dataclass(frozen=True)
class Example:
    """The example call, with what the user said about its shapes, all by argument name."""

    arguments: Arguments
    dynamic_shapes: Mapping[str, Any] | None = None
    shapes: Any = None

    @staticmethod
    def of(
        model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, shapes: Any
    ) -> Example:
        arguments = by_name(type(model), args, kwargs)
        if isinstance(dynamic_shapes, tuple | list):
            if len(args) == 1 and isinstance(args[0], Mapping) and len(dynamic_shapes) == 1:
                dynamic_shapes = dynamic_shapes[0]
            else:
                names = [*list(defaults_of(type(model)))[: len(args)], *kwargs]
                if len(names) != len(dynamic_shapes):
                    raise InputError(f"dynamic_shapes must have an entry for each of {names}")
                dynamic_shapes = dict(zip(names, dynamic_shapes, strict=True))
        arguments.pop("return_dict", None)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray) or (
                name.endswith(("_ids", "_mask")) and is_setting(value)
            ):
                raise _not_a_tensor(name, value)
            if isinstance(value, torch.Tensor) and value.numel() == 0:
                raise InputError(f'the example for "{name}" is empty; give one of the usual size')
        listed = {
            n: list(v) for n, v in arguments.items() if isinstance(v, tuple) and is_setting(v)
        }
        return Example(
            with_config_defaults(arguments | listed, model.config), dynamic_shapes, shapes
        )

    @property
    def declares_shapes(self) -> bool:
        ranged = any(isinstance(value, Input) for value in self.arguments.values())
        return ranged or self.dynamic_shapes is not None or self.shapes is not None

    def only(self, wanted: Callable[[str], bool]) -> Example:
        def some(named: Any) -> Any:
            if isinstance(named, list | tuple):
                return [some(each) for each in named]
            return None if named is None else {n: v for n, v in named.items() if wanted(n)}

        return Example(some(self.arguments), some(self.dynamic_shapes), some(self.shapes))
