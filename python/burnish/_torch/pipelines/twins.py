"""Copies of modules and pipelines that share the originals' weights and nothing else."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from burnish._errors import InputError
from burnish._torch.originals import detached_twin


def _refuse_call(module: nn.Module, args: object) -> NoReturn:
    raise InputError(
        f"this {type(module).__name__} cannot be called alone, because its weights are in an "
        "engine; call the whole component, or use the original pipeline"
    )


def outline_of(module: nn.Module) -> nn.Module:
    """A twin with its vectors only, since pipelines read layers' sizes and call final norms."""
    outline = detached_twin(
        module, lambda weight: weight.clone() if weight.ndim < 2 else weight.to("meta")
    )
    for layer in outline.modules():
        if any(weight.is_meta for weight in layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(_refuse_call)
    return outline


def models_of(pipe: Any) -> dict[str, nn.Module]:
    return {name: each for name, each in pipe.components.items() if isinstance(each, nn.Module)}


def module_at(pipe: Any, path: str) -> nn.Module | None:
    """The module at a path such as "unet" or "vae.decoder"."""
    found = pipe
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, nn.Module) else None


def pipeline_twin(pipe: Any, replacements: Mapping[str, nn.Module]) -> Any:
    """A pipeline of twins, but for the modules at the paths in `replacements`."""
    twin = copy.copy(pipe)
    for name, component in pipe.components.items():
        if name in replacements:
            component = replacements[name]
        elif isinstance(component, nn.Module):
            component = detached_twin(component)
        elif "scheduler" in name:
            component = copy.deepcopy(component)
        # Assigning would make the configuration name the replacement's class.
        vars(twin)[name] = component
    for path, replacement in replacements.items():
        owner, _, name = path.rpartition(".")
        if owner:
            setattr(module_at(twin, owner), name, replacement)
    return twin
