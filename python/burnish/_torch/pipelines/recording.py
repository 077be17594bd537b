"""Learning how a pipeline calls its components, by running it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from burnish._errors import InputError
from burnish._torch.pipelines.calls import Arguments, Call, Convention, map_leaves
from burnish._torch.pipelines.interface import weight_dtype
from burnish._torch.pipelines.twins import models_of, module_at, pipeline_twin

_STEPS = 3
_MOST_EXAMPLES = 16
_MOST_CALLS_PER_EXAMPLE = 4
#: Components that are served, and the part of each that is compiled.
_SERVED = {"text_encoder": "", "unet": "", "transformer": "", "vae": ".decoder"}


@dataclass
class Recording:
    """Some of one module's calls, in the engine's convention."""

    calls: list[Arguments] = field(default_factory=list)
    count: int = 0
    weight_dtype: torch.dtype = torch.float32


def served_paths(pipe: Any) -> list[str]:
    paths = (
        name + suffix
        for name in models_of(pipe)
        for stem, suffix in _SERVED.items()
        if name.rstrip("_0123456789") == stem
    )
    return [path for path in paths if module_at(pipe, path) is not None]


def _is_prompt(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, str) for each in value)
    return isinstance(value, str)


def examples_of(prompts: Any, shared: Mapping[str, Any]) -> list[Arguments]:
    """The keyword arguments of each example call of the pipeline."""
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    examples = []
    for prompt in prompts if isinstance(prompts, list | tuple) else [prompts]:
        if _is_prompt(prompt):
            prompt = {"prompt": prompt if isinstance(prompt, str) else list(prompt)}
        if not isinstance(prompt, Mapping):
            raise InputError(
                f"a pipeline's example is a {type(prompt).__name__}; give a list whose items are "
                "prompts, lists of prompts, or dicts of the pipeline's arguments"
            )
        examples.append({**shared, **prompt})
    if not examples and not shared:
        raise InputError('a pipeline needs at least one example prompt, as in ["a red fox"]')
    examples = examples[:_MOST_EXAMPLES] or [dict(shared)]
    for example in examples:
        if (scale := Call.of(example).lora_scale()) is not None:
            raise InputError(
                f"an example sets a LoRA scale of {scale}, which an engine cannot apply; use "
                "fuse_lora(lora_scale=...) and unload_lora_weights() before compiling"
            )
    return examples


def _shortened(pipe: Any, example: Arguments) -> Arguments:
    parameters = inspect.signature(pipe.__call__).parameters
    if "num_inference_steps" not in parameters:
        return example
    # An image-to-image pipeline takes only this share of its steps.
    strength = example.get("strength", getattr(parameters.get("strength"), "default", None))
    share = strength if isinstance(strength, float) and 0 < strength < 1 else 1
    return {"num_inference_steps": math.ceil(_STEPS / share), **example}


def _keep(path: str, leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


class _Recorder:
    def __init__(self, module: nn.Module) -> None:
        self.recording = Recording()
        self.room = 0
        self._convention = Convention(module)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.recording.count += 1
        self.recording.weight_dtype = weight_dtype(module)
        arguments = self._convention.for_engine(self._convention.by_name(args, kwargs))
        calls = self.recording.calls
        if self.room > 0 or _outline(arguments) != _outline(calls[-1]):
            calls.append(map_leaves(_keep, arguments))
        self.room -= 1


def _outline(arguments: Arguments) -> Any:
    """What tells one kind of call from another."""
    return map_leaves(
        lambda _, leaf: leaf.shape if isinstance(leaf, Tensor) else repr(leaf), arguments
    )


def record_calls(pipe: Any, examples: list[Arguments]) -> dict[str, Recording]:
    """Runs each example for a few steps on a twin, and leaves the random state as it was."""
    runner = pipeline_twin(pipe, {})
    runner.set_progress_bar_config(disable=True)
    recorders, hooks = {}, []
    for path in served_paths(runner):
        module = module_at(runner, path)
        assert module is not None
        recorders[path] = _Recorder(module)
        hooks.append(module.register_forward_pre_hook(recorders[path], with_kwargs=True))
    gpus = [runner.device] if runner.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad():
        for example in examples:
            for recorder in recorders.values():
                recorder.room = _MOST_CALLS_PER_EXAMPLE
            runner(**_shortened(runner, example))
    for hook in hooks:
        hook.remove()
    return {path: recorder.recording for path, recorder in recorders.items()}
