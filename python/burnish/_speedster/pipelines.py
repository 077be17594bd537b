"""Optimizes a diffusers pipeline, with one search for each of its heavy components."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from burnish._errors import InputError, OutOfMemoryError
from burnish._speedster import samples
from burnish._speedster.placement import free_bytes
from burnish._speedster.report import Comparison, size_text
from burnish._speedster.request import Outcome, Request
from burnish._speedster.search import search
from burnish._speedster.settings import Settings
from burnish._speedster.torch_subject import TorchSubject
from burnish._torch import pipelines
from burnish._torch.originals import tensors_of
from burnish._torch.pipelines.parts import Part

_MOST_PROMPTS = 8


def _prompts(request: Request) -> tuple[list[Any], list[str]]:
    items = list(itertools.islice(samples.items_of(request.input_data), samples.MOST_SAMPLES))
    if not items or not all(isinstance(item, str | list | Mapping) for item in items):
        raise InputError(
            "a pipeline's input_data is a list of prompts, or of dicts of its arguments such as "
            '{"prompt": "a red fox", "height": 768}'
        )
    if all(isinstance(item, str) for item in items):
        items, size = list(dict.fromkeys(items)), request.batch_size
        if size > 1:
            cycle = itertools.cycle(items)
            items = [list(itertools.islice(cycle, size)) for _ in range(0, len(items), size)]
    notes = []
    if len(items) > _MOST_PROMPTS:
        notes.append(f"Only the first {_MOST_PROMPTS} prompts were run.")
    if len(items) == 1:
        notes.append("Too few distinct prompts: none can be held out. Pass about five.")
    return items[:_MOST_PROMPTS], notes


def _check_room(pipe: Any, settings: Settings) -> int:
    """Returns the bytes that the device must take for the original."""
    device = torch.device(settings.device)
    sizes = {
        name: sum(weight.nbytes for weight in tensors_of(part) if weight.device != device)
        for name, part in pipe.components.items()
        if isinstance(part, torch.nn.Module)
    }
    room = min(free_bytes(device), settings.build.get("memory_budget") or math.inf)
    if sum(sizes.values()) > room:
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items())
        raise OutOfMemoryError(
            f"the pipeline needs {size_text(sum(sizes.values()))} for its weights ({parts}), and "
            f"{size_text(room)} is available on {device}; load it in FP16, or free some memory"
        )
    return sum(sizes.values())


def _less(settings: Settings, taken: int) -> Settings:
    """The components share one budget."""
    if budget := settings.build.get("memory_budget"):
        return replace(settings, build={**settings.build, "memory_budget": max(budget - taken, 1)})
    return settings


def _search_part(part: Part, settings: Settings) -> tuple[Any, Comparison]:
    data = samples.split(samples.Sample(tuple(inputs)) for inputs in part.samples)
    subject = TorchSubject(
        part.name,
        part.module,
        data.example,
        lambda module, example: part.build,
        settings,
        part.precisions_to_avoid,
    )
    engine, comparison = search(subject, data, settings)
    return (comparison.notes[-1] if engine is None else engine), comparison


def optimize_pipeline(pipe: Any, request: Request) -> Outcome:
    settings = request.settings
    prompts, notes = _prompts(request)
    if request.dynamic_info is not None:
        notes.append("dynamic_info is not needed: a pipeline takes any batch and image size.")
    taken = _check_room(pipe, settings)
    draft = pipelines.record(pipe, prompts, settings.device)
    notes += [f'"{name}" stays in PyTorch: {reason}' for name, reason in draft.skipped.items()]
    chosen, networks = {}, []
    for part in draft.parts:
        chosen[part.name], comparison = _search_part(part, _less(settings, taken))
        networks.append(comparison)
        if comparison.chosen is not comparison.original:
            taken += comparison.chosen.weight_bytes or 0
    if all(isinstance(choice, str) for choice in chosen.values()):
        result = pipe if str(pipe.device) == settings.device else draft.pipeline
        return Outcome(result, tuple(networks), tuple(notes))
    return Outcome(draft.assemble(chosen), tuple(networks), tuple(notes))
