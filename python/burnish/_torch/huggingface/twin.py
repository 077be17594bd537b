"""A stand-in for the user's model, which capture may change freely. It shares every weight."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from burnish._torch.huggingface import attention
from burnish._torch.originals import twin_of

_CONTENTS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


def _implementation(model: PreTrainedModel, with_weights: bool) -> str:
    present = model.config._attn_implementation
    # Of the implementations that can be traced, only "eager" applies a cap to the scores.
    capped = present != "sdpa" and getattr(model.config, "attn_logit_softcapping", None)
    if present == "eager" or with_weights or capped or not model._supports_sdpa:
        return "eager"
    return attention.NAME if model._can_set_attn_implementation() else "sdpa"


def _fix_rotary_frequencies(module: Any) -> int | None:
    """Some rotary embeddings switch on the largest position. Returns the length where they do."""
    kind = getattr(module, "rope_type", None)
    if not isinstance(kind, str) or not (kind == "longrope" or "dynamic" in kind):
        return None
    module.rope_type = "default"
    module.inv_freq = module.original_inv_freq
    if kind == "longrope":
        return int(module.config.rope_parameters["original_max_position_embeddings"])
    return int(module.original_max_seq_len)


def traceable_twin(model: PreTrainedModel, attention_weights: bool) -> tuple[Any, int | None]:
    """Returns the twin, and the length up to which it equals `model`, if there is a limit."""
    twin = twin_of(model, lambda tensor: tensor)
    copies: dict[int, Any] = {}
    for module in twin.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
    chosen = [
        (each.config, _implementation(each, attention_weights))
        for each in twin.modules()
        if isinstance(each, PreTrainedModel)
    ]
    # Outer models come first, so an inner one's choice overrides what its parent hands down.
    for config, implementation in chosen:
        config._attn_implementation = implementation
    limits = [_fix_rotary_frequencies(each) for each in twin.modules()]
    return twin, min(filter(None, limits), default=None)


def table_limit(model: Any, decoder: bool) -> int | None:
    """How many positions the model has embeddings for. An engine does not check an index."""
    config = model.config.get_text_config(decoder=decoder or None)
    if getattr(config, "rope_parameters", None) or not getattr(
        config, "position_biased_input", True
    ):
        return None
    names = ("max_target_positions",) * decoder + ("max_position_embeddings",)
    limit = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not isinstance(limit, int) or limit < 1:
        return None
    for path, module in model.named_modules():
        # RoBERTa and its kin count from the padding token.
        if path.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(min(limit, module.num_embeddings - module.padding_idx - 1))
    return limit


class Wrapper(nn.Module):
    """A base for other ways to call a model, in which its weights and layers keep their names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: vars(model)[name] for name in _CONTENTS}, training=False)
        self._original: Callable[[], nn.Module] = lambda: model

    def wrapped(self) -> Any:
        # Capture swaps the contents of this module, so they are handed on at each call.
        model: Any = object.__new__(type(self._original()))
        vars(model).update(vars(self._original()), **{name: vars(self)[name] for name in _CONTENTS})
        return model
