"""Calls a compiled step as transformers calls a decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicCache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils.generic import ModelOutput

from burnish._errors import InputError
from burnish._torch.huggingface import classes
from burnish._torch.huggingface.arguments import (
    Arguments,
    check_settings,
    defaults_of,
    not_built_for,
    refuse_packing,
    take_tensor,
    without,
)
from burnish._torch.huggingface.cache import buffers_for, check_kind
from burnish._torch.huggingface.step import Layout, default_positions
from burnish._torch.huggingface.stepper import Stepper
from burnish._torch.module import CompiledModule

# A generation may stop long before its limit, so room is made for this many tokens at a time.
_MOST_RESERVED = 1024


def expect(cache: Any, length: int) -> None:
    """Says how far a cache will grow at most, so that its buffers need not move."""
    cache._burnish_expected = length


def _kept(wanted: Any, length: int, device: torch.device) -> Tensor:
    if isinstance(wanted, int):
        chosen = range(length)[-wanted:]
        return torch.arange(chosen.start, chosen.stop, device=device)
    try:
        indices = wanted.cpu() if isinstance(wanted, Tensor) else wanted
        return torch.arange(length)[indices].to(device)
    except (IndexError, TypeError) as error:
        raise InputError(f"logits_to_keep does not fit {length} tokens: {error}") from None


class Decoder:
    def __init__(self, kind: type, layout: Layout, step: CompiledModule) -> None:
        self.layout = layout
        self.output = classes.find(layout.output, ModelOutput)
        self._defaults = defaults_of(kind)
        self._device = step.device
        self._stepper = Stepper(step)

    def _tokens(self, arguments: Arguments) -> dict[str, Tensor]:
        tokens = {}
        for name, dtype in self.layout.tokens.items():
            if name not in arguments:
                for other in arguments.keys() & self._defaults.keys():
                    if other.endswith(("input_ids", "inputs_embeds")):
                        raise not_built_for(other, arguments[other])
            tokens[name] = take_tensor(arguments, name, getattr(torch, dtype), self._device)
            if tokens[name].dim() < 2 or tokens[name].numel() == 0:
                raise InputError(
                    f'"{name}" has the shape {tuple(tokens[name].shape)}; give at least one row '
                    "of at least one token, as [batch, length]"
                )
        return tokens

    def _mask(self, arguments: Arguments, batch: int, start: int, length: int) -> Tensor:
        name = f"{self.layout.prefix}attention_mask"
        if name not in arguments:
            return torch.ones((batch, start + length), dtype=torch.long, device=self._device)
        mask = take_tensor(arguments, name, torch.long, self._device)
        if mask.shape != (batch, start + length):
            raise InputError(
                f'"{name}" has the shape {tuple(mask.shape)}, but must have an entry for each of '
                f"the {start} cached and {length} new tokens: ({batch}, {start + length})"
            )
        return mask

    def _positions(self, arguments: Arguments, mask: Tensor, length: int) -> dict[str, Tensor]:
        layout, (batch, total) = self.layout, mask.shape
        name, found = f"{layout.prefix}position_ids", {}
        if layout.positions is not None and name in arguments:
            given = take_tensor(arguments, name, torch.long, self._device)
            found[name] = given.expand(batch, -1) if given.shape == (1, length) else given
        elif layout.positions is not None:
            found[name] = default_positions(layout.positions, mask, length)
        if layout.limit is not None and total > layout.limit:
            # Padding takes no position. Looking waits for the device, and so comes last.
            reached = int(found[name].max()) + 1 if found and not layout.exact else total
            if reached > layout.limit:
                raise InputError(
                    f"the sequence has reached {reached} tokens, but the compiled model has "
                    f"{layout.limit} positions; shorten the prompt or lower max_new_tokens"
                )
        return found

    def step(
        self, arguments: Arguments, cache: Any, context: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Appends to `cache`, which a refused call leaves as it was. Returns the other fields."""
        layout, device = self.layout, self._device
        check_kind(cache)
        home = getattr(arguments.get(next(iter(layout.tokens))), "device", device)
        inputs = self._tokens(arguments)
        batch, length = next(iter(inputs.values())).shape[:2]
        start = cache.get_seq_length()
        total = start + length
        mask = self._mask(arguments, batch, start, length)
        inputs |= self._positions(arguments, mask, length)
        if layout.keeps:
            inputs["logits_to_keep"] = _kept(arguments.pop("logits_to_keep", 0), length, device)
        unwanted = check_settings(arguments, layout.settings, self._defaults)

        room = min(getattr(cache, "_burnish_expected", 0), total + _MOST_RESERVED)
        buffers = buffers_for(cache, layout.slots, batch, total, room, device)
        if not layout.exact:
            mask = functional.pad(mask, (0, buffers.capacity - total))
            inputs["start"] = torch.full((1,), start, dtype=torch.long, device=device)
        inputs[f"{layout.prefix}attention_mask"] = mask
        fields = without(self._stepper(inputs | dict(context), buffers), unwanted)
        buffers.show(cache, total)
        if (name := f"{layout.prefix}attentions") in fields:
            fields[name] = tuple(weights[..., :total] for weights in fields[name])
        return fields if home == device else tree_map_only(Tensor, lambda x: x.to(home), fields)

    def __call__(self, model: Any, arguments: Arguments) -> Any:
        cache = arguments.pop("past_key_values", None)
        use_cache = arguments.pop("use_cache", getattr(model.config, "use_cache", True))
        if cache is None and not use_cache:
            refuse_packing(arguments)
        cache = DynamicCache() if cache is None else cache
        labels = arguments.pop("labels", None) if self.layout.shifts_labels else None
        fields = self.step(arguments, cache, {})
        if labels is not None:
            size = fields["logits"].shape[-1]
            fields["loss"] = ForCausalLMLoss(fields["logits"], labels, vocab_size=size)
        return self.output(**fields, past_key_values=cache if use_cache else None)
