"""Captures a decoder's step once, for profiles that serve one token, a prompt and all the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish._torch.capture import request_of
from burnish._torch.huggingface.arguments import Arguments, Example
from burnish._torch.huggingface.cache import Slot, capacity_for, numbered
from burnish._torch.huggingface.part import (
    Part,
    Profile,
    Tiers,
    batch_tiers,
    length_tiers,
    named_dims,
    profiles_of,
    shapes_of,
)
from burnish._torch.huggingface.step import CrossProjection, Layout, Step
from burnish._torch.inputs import UNBOUNDED, resized
from burnish._torch.sizes import Range
from burnish._torch.trace import Trace

_TYPICAL_CAPACITY = 256
_TUNED_DECODE_BATCH = 16
# They differ, so that the trace cannot take one axis for another.
_TRACED = {"batch": 2, "length": 5, "kept": 3, "total": 9, "capacity": 32}


def declared_ranges(model: Any, example: Example) -> tuple[Arguments, dict[str, list[Range]]]:
    """The arguments with a tensor for each `Input`, and their ranges if any are declared."""
    if not example.declares_shapes:
        return example.arguments, {}
    leaves = request_of(
        model, (), example.arguments, example.dynamic_shapes, example.shapes
    ).examples
    ranges = {
        leaf.name: [
            Range(max(leaf.axes[i].low, 1), size, leaf.axes[i].high)
            if i in leaf.axes
            else Range(size, size, size)
            for i, size in enumerate(leaf.tensor.shape)
        ]
        for leaf in leaves
    }
    tensors = {leaf.name: leaf.tensor for leaf in leaves if leaf.name in example.arguments}
    return example.arguments | tensors, ranges


def _tiers(
    rows: int, tokens: int, limit: int | None, declared: Mapping[str, Range]
) -> tuple[Tiers, Tiers]:
    batch, length = batch_tiers(rows, tokens), length_tiers(tokens, None)
    if limit is not None:
        # The caller checks the limit. As a bound, it would have the engine tuned all the way there.
        near, rest = length.within(Range(1, tokens, max(tokens, limit)))
        length = Tiers(near, rest._replace(max=UNBOUNDED) if rest.max > near.max else rest)
    if "batch" in declared:
        batch = batch.within(declared["batch"])
    if "length" in declared:
        # Any shorter one is served too, since generation feeds single tokens.
        length = length.within(declared["length"]._replace(min=1))
    return batch, length


def _profiles(batch: Tiers, length: Tiers, others: Mapping[str, Range]) -> list[Profile]:
    most = min(batch.rest.max, max(batch.near.max, _TUNED_DECODE_BATCH))
    decode = {"batch": batch.near._replace(max=most), "length": Range(1, 1, 1)}
    profiles: list[Profile] = []
    for profile in [decode, *profiles_of({"batch": batch, "length": length})]:
        tokens = profile["length"]
        longest = tokens.max if tokens.max <= length.near.max else tokens.opt
        # An unbounded capacity also keeps the engine from reserving memory for the largest shape.
        typical = _TYPICAL_CAPACITY if profile is decode else capacity_for(longest)
        capacity = Range(1, typical, UNBOUNDED)
        sizes = {"length": tokens, "kept": tokens, "capacity": capacity, "total": capacity}
        profiles.append({**profile, **sizes, **others})
    return profiles


def _in_place(trace: Trace) -> Trace:
    """As if the step had copied its first results into the cache, which would be traced twice."""
    inputs = zip(trace.sizes.names, trace.inputs, strict=True)
    cache = [placeholder for name, placeholder in inputs if name.startswith("cache")]
    return replace(trace, mutated=[*trace.mutated, *cache], output=trace.output.children[1])


def capture_step(
    twin: Any,
    layout: Layout,
    arguments: Arguments,
    declared: Mapping[str, Range],
    context: Mapping[str, Tensor],
    cross_slots: Sequence[Slot],
) -> Part:
    """`context` has the encoder's result as "encoded", and its "attention_mask" if there is one."""
    tensors: dict[str, Tensor] = {}
    axes: dict[str, dict[int, str]] = {}
    others = {}
    traced = dict(_TRACED)

    def add(name: str, like: Tensor, *shape: int | str) -> None:
        sizes = tuple(traced[size] if isinstance(size, str) else size for size in shape)
        tensors[name] = resized(like.detach(), sizes).to(twin.device)
        axes[name] = {i: s for i, s in enumerate(shape) if isinstance(s, str)}

    def add_slots(stem: str, slots: Sequence[Slot], length: str) -> None:
        empty = [torch.zeros(0, dtype=getattr(torch, slot.dtype)) for slot in slots]
        for (name, like), slot in zip(numbered(stem, empty).items(), slots, strict=True):
            add(name, like, "batch", slot.heads, length, slot.width)

    one, prefix = torch.ones((1, 1), dtype=torch.long), layout.prefix
    for name in layout.tokens:
        add(name, arguments[name], "batch", "length", *arguments[name].shape[2:])
    add(f"{prefix}attention_mask", one, "batch", "total" if layout.exact else "capacity")
    if layout.positions is not None:
        add(f"{prefix}position_ids", one, "batch", "length")
    if layout.keeps:
        add("logits_to_keep", 0 * one[0], "kept")
    if not layout.exact:
        add("start", one[0], 1)
    add_slots("cache", layout.slots, "capacity")
    for name, tensor in context.items():
        # A speech model's mask is longer than its encoder's result.
        axis = "source" if tensor.shape[1] == context["encoded"].shape[1] else "frames"
        traced[axis], others[axis] = max(tensor.shape[1], 2), Range(1, tensor.shape[1], UNBOUNDED)
        add(name, tensor, "batch", axis, *tensor.shape[2:])
    add_slots("cross", cross_slots, "source")

    rows, tokens = arguments[next(iter(layout.tokens))].shape[:2]
    profiles = _profiles(*_tiers(rows, tokens, layout.limit, declared), others)
    part = Part.whole(Step(twin, layout), tensors, named_dims(axes), None)
    assert part.captured is not None
    traces = [_in_place(trace) for trace in part.captured.traces]
    captured = replace(part.captured, traces=traces)
    return replace(part, captured=captured, shapes=shapes_of(tensors, axes, profiles))


def capture_cross_projection(twin: Any, encoded: Tensor) -> Part:
    rows, length, width = encoded.shape
    tensors = {"encoded": resized(encoded, (2, max(length, 3), width))}
    axes = {"encoded": {0: "batch", 1: "source"}}
    profile = {"batch": Range(1, rows, UNBOUNDED), "source": Range(1, length, UNBOUNDED)}
    shapes = shapes_of(tensors, axes, [profile])
    return Part.whole(CrossProjection(twin), tensors, named_dims(axes), shapes)
