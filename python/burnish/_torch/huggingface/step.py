"""One call of a decoder over a cache of fixed capacity, in the form in which it is captured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from burnish._torch.huggingface.attention import traced_cache
from burnish._torch.huggingface.cache import Slot, fill, tensors_of
from burnish._torch.huggingface.twin import Wrapper


@dataclass(frozen=True)
class Layout:
    """What a step takes and gives.

    Attributes:
        prefix: "decoder_" if the model has an encoder too. It starts the names of the mask and
            the positions.
        tokens: The element type of each input that has an entry for every new token.
        positions: The rule for `position_ids` that are left out, if the model takes any.
        keeps: Whether the step takes the indices of the positions to give logits for.
        shifts_labels: Whether its loss is the usual one for the next token.
        exact: Whether the model sees just the filled part of the cache, and not its capacity.
        limit: The most positions, if the model has a limit.
        settings: The arguments that are fixed.
        output: The lineage of the output's class.
    """

    prefix: str
    tokens: Mapping[str, str]
    positions: str | None
    keeps: bool
    shifts_labels: bool
    exact: bool
    slots: Sequence[Slot]
    limit: int | None
    settings: dict[str, Any]
    output: Sequence[str]

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Layout:
        return Layout(**{**data, "slots": [Slot(*slot) for slot in data["slots"]]})


def default_positions(rule: str, mask: Tensor, length: int) -> Tensor:
    """Positions of the last `length` tokens: by their "place", or counting the "unmasked" ones."""
    batch, total = mask.shape
    if rule == "unmasked":
        return (mask.cumsum(1) * mask - 1)[:, total - length :]
    return torch.arange(total - length, total, device=mask.device).repeat(batch, 1)


class Step(Wrapper):
    """Returns the new values of "cache0", "cache1" and so on, and the output's other fields.

    A decoder that has an encoder also takes its result as "encoded", and the keys and values made
    from that as "cross0", "cross1" and so on.
    """

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__(model)
        self._layout = layout

    def forward(self, **inputs: Any) -> tuple[list[Tensor], dict[str, Any]]:
        layout = self._layout
        buffers = [inputs.pop(f"cache{index}") for index in range(len(layout.slots))]
        if layout.exact:
            total = inputs[f"{layout.prefix}attention_mask"].shape[1]
            start = total - inputs[next(iter(layout.tokens))].shape[1]
            torch._check(start >= 0)  # type: ignore[no-untyped-call]
        else:
            start = inputs.pop("start")[0]
        own = cache = traced_cache(buffers, start)
        if layout.prefix:
            cross = DynamicCache()
            fill(cross, [inputs.pop(f"cross{index}") for index in range(len(buffers))])
            cache = EncoderDecoderCache(own, cross)
            inputs["encoder_outputs"] = BaseModelOutput(inputs.pop("encoded"))
        output = self.wrapped()(
            **inputs, **layout.settings, past_key_values=cache, use_cache=True, return_dict=True
        )
        return tensors_of(own), {
            name: value
            for name, value in output.items()
            if name != "past_key_values" and not name.startswith("encoder_")
        }


class CrossProjection(Wrapper):
    """The keys and values of an encoder's result. The rest of the decoder drops out as unused."""

    def forward(self, encoded: Any) -> list[Tensor]:
        output = self.wrapped()(
            encoder_outputs=BaseModelOutput(encoded),
            decoder_input_ids=encoded.new_zeros((encoded.shape[0], 2), dtype=torch.long),
            use_cache=True,
            return_dict=True,
        )
        return tensors_of(output.past_key_values.cross_attention_cache)
