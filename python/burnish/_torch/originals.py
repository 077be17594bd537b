"""Reads the user's module, and keeps it as it was."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from burnish._errors import InputError, UnsupportedError
from burnish._torch.report import joined

_CONTAINERS = (dict, list, set)
_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def owner_of(function: Callable[..., Any]) -> nn.Module:
    """The module that holds the weights. For a plain function, one made of those that it names."""
    if not callable(function):
        raise InputError(
            f"cannot compile a {type(function).__name__}; pass a torch.nn.Module, a function or an "
            "ExportedProgram (burnish.build takes an ONNX model)"
        )
    if isinstance(function, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise UnsupportedError(
            "cannot compile TorchScript; pass the module that it was made from, or give its "
            "torch.onnx.export to burnish.build"
        )
    if isinstance(function, functools.partial):
        return owner_of(function.func)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        return owner
    holder = nn.Module().eval()
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        for name, value in {**names.globals, **names.nonlocals}.items():
            if isinstance(value, nn.Module):
                holder._modules[name] = value
    return holder


def tensors_of(module: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """By path, what it and the modules within have besides parameters, buffers and children."""
    return {
        joined(path, name): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _MODULE_MACHINERY
    }


def unlisted_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those that its state_dict lacks: buffers that are not persistent, and plain attributes."""
    found: dict[str, Any] = dict(module.named_buffers(remove_duplicate=False))
    for path, value in attributes_of(module).items():
        items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        if isinstance(items, dict):
            found |= {f"{path}.{key}": item for key, item in items.items()}
        else:
            found[path] = value
    listed = set(map(id, module.state_dict(keep_vars=True).values()))
    return {
        path: value
        for path, value in found.items()
        if isinstance(value, torch.Tensor) and id(value) not in listed
    }


def tensors_by_key(module: nn.Module) -> dict[str, torch.Tensor]:
    found = module.state_dict(keep_vars=True) | unlisted_tensors(module)
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}


def weight_type(module: nn.Module) -> torch.dtype:
    """The floating-point type of its largest weight."""
    floats = [tensor for tensor in module.parameters() if tensor.is_floating_point()]
    return max(floats, key=torch.numel).dtype if floats else torch.float32


def _own_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
        for name, value in attributes.items()
    }


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Whatever the block does to attributes is undone.

    The flags are set directly, since an override of `train` may change weights.
    """
    saved = [(part, dict(vars(part))) for part in module.modules()]
    try:
        for part, attributes in saved:
            vars(part).update(_own_containers(attributes), training=False)
        # Export cannot trace a parameter that was made in inference mode from outside that mode.
        inference = any(x.requires_grad and x.is_inference() for x in module.parameters())
        with torch.inference_mode(inference), torch.no_grad():
            yield
    finally:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)


def twin_of(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A module of the same classes in evaluation mode, whose tensors went through `convert`."""
    twins = {id(part): object.__new__(type(part)) for part in module.modules()}
    tensors: dict[int, torch.Tensor] = {}

    def counterpart(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in tensors:
                tensors[id(value)] = convert(value)
            return tensors[id(value)]
        if isinstance(value, types.MethodType) and id(value.__self__) in twins:
            return types.MethodType(value.__func__, twins[id(value.__self__)])
        if type(value) in (list, tuple):
            return type(value)(map(counterpart, value))
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, item in value.items():
                if (other := counterpart(item)) is not item:
                    result[key] = other
            return result
        return copy.copy(value) if isinstance(value, set) else twins.get(id(value), value)

    for part in module.modules():
        vars(twins[id(part)]).update(counterpart(vars(part)), training=False)
    return twins[id(module)]


def detached_twin(
    module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> nn.Module:
    """A twin with parameters of its own, so that moving or casting it leaves `module` as it was."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        data = convert(tensor.detach())
        return nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data

    return twin_of(getattr(module, "_orig_mod", module), own)
