"""Putting engines into a new pipeline, and what that pipeline can do besides making images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn

from burnish._errors import InputError
from burnish._torch import store
from burnish._torch.module import CompiledModule
from burnish._torch.options import resolve_device
from burnish._torch.pipelines.interface import Interface
from burnish._torch.pipelines.stand_in import CompiledComponent
from burnish._torch.pipelines.twins import models_of, module_at, pipeline_twin
from burnish._torch.report import Report

_REFIT = "use it on the original pipeline, call fuse_lora and unload_lora_weights, and refit"
_COMPILE = "use it on the original pipeline, and compile that again"
_PLACE = "an engine's weights stay on its device"
#: Pipelines skip components of unknown classes in most of these, and say nothing.
_REFUSED = {
    **dict.fromkeys(("load_lora_weights", "set_adapters", "enable_lora", "fuse_lora"), _REFIT),
    **dict.fromkeys(
        ("unfuse_lora", "disable_lora", "delete_adapters", "unload_lora_weights"),
        "refit from a pipeline that has the weights you want",
    ),
    **dict.fromkeys(("load_ip_adapter", "unload_ip_adapter", "set_ip_adapter_scale"), _COMPILE),
    **dict.fromkeys(("load_textual_inversion", "enable_freeu", "disable_freeu"), _COMPILE),
    **dict.fromkeys(
        ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload"),
        _PLACE,
    ),
    "save_pretrained": "use burnish.save_model",
}


def _refuse(method: str, remedy: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(f"{method}() does not work on a compiled pipeline; {remedy}")


def compiled_components(pipe: Any) -> dict[str, CompiledComponent]:
    return {
        path: layer
        for name, model in models_of(pipe).items()
        for path, layer in model.named_modules(prefix=name)
        if isinstance(layer, CompiledComponent)
    }


def _require_plain(pipe: Any) -> None:
    if compiled := compiled_components(pipe):
        raise InputError(
            f"this pipeline's {', '.join(compiled)} are compiled already; pass the original"
        )
    for name, model in models_of(pipe).items():
        if any(hasattr(layer, "_hf_hook") for layer in model.modules()):
            raise InputError(
                f'"{name}" is offloaded or spread over devices; call remove_all_hooks() or '
                "reset_device_map() on the pipeline first"
            )


def placed_twin(pipe: Any, device: str | torch.device | None) -> Any:
    """A twin of a plain pipeline, wholly on one device."""
    _require_plain(pipe)
    twin = pipeline_twin(pipe, {})
    for model in models_of(twin).values():
        nn.Module.to(model, pipe.device if device is None else resolve_device(device))
    return twin


def _rebind(models: Mapping[str, nn.Module], source: Any) -> list[tuple[torch.Tensor, Any]]:
    """Each weight that stayed in PyTorch, with its counterpart in `source`."""
    pairs = []
    for name, model in models.items():
        theirs = module_at(source, name)
        if theirs is None:
            raise InputError(f'the pipeline to refit from has no "{name}"')
        weights = theirs.state_dict()
        for key, ours in model.state_dict(keep_vars=True).items():
            if ours.numel() == 0:
                continue
            if key not in weights or weights[key].shape != ours.shape:
                raise InputError(
                    f'the pipeline to refit from has no "{name}.{key}" of shape {tuple(ours.shape)}'
                )
            pairs.append((ours, weights[key]))
    return pairs


@dataclass(frozen=True)
class _Refit:
    """It holds the models and not their pipeline, since a cycle would delay freeing the GPU."""

    models: dict[str, nn.Module]
    compiled: dict[str, CompiledComponent]

    def __call__(self, source: Any) -> None:
        if not hasattr(source, "components") or compiled_components(source):
            raise InputError("refit takes a plain diffusers pipeline that has the new weights")
        pairs = _rebind(self.models, source)
        for path, component in self.compiled.items():
            component.interface.check(_counterpart(source, path))
        changes = [
            component._prepare_refit(_counterpart(source, path))
            for path, component in self.compiled.items()
        ]
        for change in changes:
            change()
        for ours, theirs in pairs:
            ours.data = theirs.to(ours)


def _counterpart(pipe: Any, path: str) -> nn.Module:
    module = module_at(pipe, path)
    if module is None:
        raise InputError(f'the {type(pipe).__name__} has no "{path}", which was compiled')
    return module


def assemble(
    pipe: Any, built: Sequence[tuple[Interface, CompiledModule]], notes: tuple[str, ...] = ()
) -> Any:
    compiled = {
        interface.path: CompiledComponent(_counterpart(pipe, interface.path), module, interface)
        for interface, module in built
    }
    result = pipeline_twin(pipe, compiled)
    if built:
        for model in models_of(result).values():
            nn.Module.to(model, built[0][1].device)
    report = Report.merged({path: each.report for path, each in compiled.items()})
    vars(result).update(
        {name: partial(_refuse, name, why) for name, why in _REFUSED.items() if compiled},
        report=replace(report, notes=(*report.notes, *notes)),
        refit=_Refit(models_of(result), compiled),
        _burnish_notes=notes,
    )
    return result


@dataclass(frozen=True)
class StoredPipeline:
    """A pipeline's engines. Its other components come from the `pipe` that loading is given."""

    _stored_kind: ClassVar[str] = "pipeline"

    pipe: Any

    def _write(self, folder: Path) -> dict[str, Any]:
        components = []
        for path, component in compiled_components(self.pipe).items():
            store.write(component._compiled, folder / path)
            components.append(component.interface.to_json())
        return {"components": components, "notes": vars(self.pipe).get("_burnish_notes", ())}

    @classmethod
    def _read(cls, folder: Path, manifest: dict[str, Any], context: store.LoadContext) -> Any:
        pipe = context.extras.get("pipe")
        if not hasattr(pipe, "components"):
            raise InputError(
                f"{folder} holds only the engines of a pipeline; pass the original for the rest, "
                "as in load_model(directory, pipe=pipe)"
            )
        _require_plain(pipe)
        interfaces = [Interface.from_json(each) for each in manifest["components"]]
        for interface in interfaces:
            interface.check(_counterpart(pipe, interface.path))
        built = [(each, store.read(folder / each.path, context)) for each in interfaces]
        return assemble(pipe, built, tuple(manifest["notes"]))
