"""A pipeline between the recording of its examples and the choice of its engines."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from burnish._errors import InputError, UnsupportedError
from burnish._progress import reporting
from burnish._torch.module import CompiledModule
from burnish._torch.options import CompileOptions
from burnish._torch.pipelines.assembly import assemble, placed_twin
from burnish._torch.pipelines.parts import Part, obstacle
from burnish._torch.pipelines.recording import examples_of, record_calls
from burnish._torch.pipelines.twins import models_of

_log = logging.getLogger("burnish")


class Draft:
    """`pipeline` is an eager twin of the user's, and `skipped` says why a model is not a part."""

    def __init__(
        self, pipe: Any, prompts: Any, device: str | torch.device | None, shared: Mapping[str, Any]
    ) -> None:
        self.examples = examples_of(prompts, shared)
        self.pipeline = placed_twin(pipe, device)
        self.parts: list[Part] = []
        self.obstacles: dict[str, str] = {}
        recordings = record_calls(self.pipeline, self.examples)
        for path, recording in recordings.items():
            if reason := obstacle(recording):
                self.obstacles[path] = reason
                continue
            owner, _, rest = path.partition(".")
            component = getattr(self.pipeline, owner).get_submodule(rest)
            self.parts.append(Part(path, component, recording, len(self.examples)))
        served = {path.partition(".")[0] for path in recordings}
        self.skipped = self.obstacles | {
            name: "only denoisers, text encoders and VAE decoders are compiled"
            for name in models_of(self.pipeline)
            if name not in served
        }

    def assemble(
        self, chosen: Mapping[str, CompiledModule | str], notes: tuple[str, ...] = ()
    ) -> Any:
        """A new pipeline. A part that is given text stays in PyTorch, for that reason."""
        built, left = [], dict(self.skipped)
        for part in self.parts:
            choice = chosen.get(part.name, "no engine was chosen for it")
            if isinstance(choice, str):
                left[part.name] = choice
            else:
                built.append((part.interface, choice))
        reasons = (f'"{name}" stays in PyTorch: {reason}' for name, reason in left.items())
        return assemble(self.pipeline, built, (*notes, *reasons))


def _is_finite(module: torch.nn.Module, part: Part) -> bool:
    with torch.no_grad():
        outputs = (leaf for sample in part.samples for leaf in tree_leaves(module(*sample)))
        return all(bool(x.isfinite().all()) for x in outputs if isinstance(x, torch.Tensor))


def _build(part: Part, options: CompileOptions, notes: list[str]) -> CompiledModule:
    """Builds in the precision asked for, unless the component is known or seen to overflow."""
    # PyTorch's FP32 convolutions use TF32, and without it a decoder is many times slower.
    wide = "tf32" if part.interface.weight_dtype == torch.float32 else None
    reason = part.precisions_to_avoid.get(options.precision or "fp16")
    if reason is None:
        built = part.build(options)
        narrowed = options.precision == "fp16" and part.interface.weight_dtype != torch.float16
        if options.dryrun or not narrowed or _is_finite(built, part):
            return built
        if not _is_finite(part.module, part):
            return built
        del built
        reason = "it overflows FP16 on the examples"
    notes.append(f'"{part.name}" is built in {wide or "its own types"}: {reason}')
    _log.warning(notes[-1])
    return part.build(replace(options, precision=wide))


def _choose(part: Part, options: CompileOptions, notes: list[str]) -> CompiledModule | str:
    try:
        return _build(part, options, notes)
    except UnsupportedError as error:
        if options.require_full_compilation:
            raise UnsupportedError(f'"{part.name}": {error}') from error
        _log.warning(f'"{part.name}" stays in PyTorch: {error}')
        return str(error)


def compile_all(pipe: Any, prompts: Any, shared: Mapping[str, Any], options: CompileOptions) -> Any:
    if options.shapes:
        raise InputError(
            "a pipeline takes no shapes, since every size works; to tune for one, give an example "
            'such as {"prompt": "a red fox", "height": 768, "width": 768}'
        )
    notes: list[str] = []
    with reporting(options.progress) as report:
        report("running the examples", 0, 1)
        draft = Draft(pipe, prompts, options.device, shared)
        for name, reason in draft.obstacles.items():
            if options.require_full_compilation:
                raise UnsupportedError(f'"{name}" cannot be compiled: {reason}')
            _log.warning(f'"{name}" stays in PyTorch: {reason}')
        live = replace(options, progress=report)
        chosen = {part.name: _choose(part, live, notes) for part in draft.parts}
    for choice in chosen.values():
        if isinstance(choice, CompiledModule):
            choice._report_to(options.progress)
    return draft.assemble(chosen, tuple(notes))
