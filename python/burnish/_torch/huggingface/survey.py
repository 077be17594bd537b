"""Finds out how a model uses its cache, without the cost of running it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.generic import ModelOutput

from burnish._errors import InputError, UnsupportedError
from burnish._torch.checked_indices import CheckedIndices
from burnish._torch.huggingface import classes
from burnish._torch.huggingface.arguments import Arguments, defaults_of, is_setting
from burnish._torch.huggingface.cache import Slot, check_kind, tensors_of
from burnish._torch.huggingface.step import Layout, default_positions
from burnish._torch.huggingface.twin import table_limit
from burnish._torch.originals import evaluating

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
# A step takes these at any call, whether or not the example has them.
_ALWAYS_TAKEN = ("past_key_values", "use_cache", "logits_to_keep")


class NoCacheError(UnsupportedError):
    """The model's state cannot be kept in buffers. The message says why."""


def dry_run(model: Any, arguments: Mapping[str, Any], device: torch.device) -> Any:
    """The model's output, in tensors that have shapes but no values."""
    try:
        # As under export, so that transformers picks the same code.
        exporting = _compiling_state_context()
        with evaluating(model), exporting, FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = {
                name: mode.from_tensor(value).to(device) if isinstance(value, Tensor) else value
                for name, value in arguments.items()
            }
            return model(**fakes, return_dict=True)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise NoCacheError(f"it cannot be traced ({type(error).__name__}: {first_line})") from error


def slots_of(cache: Any) -> list[Slot]:
    try:
        check_kind(cache)
    except InputError:
        kinds = sorted({type(layer).__name__ for layer in getattr(cache, "layers", [cache])})
        raise NoCacheError(f"its state is not just keys and values ({', '.join(kinds)})") from None
    # BART's cache has as many layers as the deeper of its halves.
    tensors = tensors_of(cache)
    while tensors and tensors[-1] is None:
        tensors.pop()
    if not tensors or any(each is None or each.dim() != 4 for each in tensors):
        raise NoCacheError("not every layer stores keys and values by head")
    return [Slot(t.shape[1], t.shape[3], str(t.dtype).removeprefix("torch.")) for t in tensors]


class _FirstKeysError(Exception):
    pass


class _Tripwire(DynamicCache):
    def update(self, key_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise _FirstKeysError(key_states)


def _first_keys(model: Any, arguments: Arguments) -> Tensor:
    """Runs no further than the first layer's keys."""
    cache: Any = _Tripwire(config=model.config)
    if "encoder_outputs" in arguments:
        cache = EncoderDecoderCache(cache, DynamicCache())
    try:
        with evaluating(model), CheckedIndices():
            model(**arguments, past_key_values=cache, use_cache=True)
    except _FirstKeysError as stop:
        keys: Tensor = stop.args[0]
        return keys
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise NoCacheError(f"it does not run on tokens and a DynamicCache ({error})") from error
    raise NoCacheError("it does not update the cache that it is given")


def position_rule(model: Any, prefix: str, context: Arguments) -> str | None:
    if f"{prefix}position_ids" not in defaults_of(type(model)):
        return None
    mask = torch.tensor([[0, 0, 1, 1]], device=model.device)
    padded = context | {f"{prefix}input_ids": mask + 1, f"{prefix}attention_mask": mask}
    unaided = _first_keys(model, padded)
    for rule in ("place", "unmasked"):
        positions = {f"{prefix}position_ids": default_positions(rule, mask, 4)}
        # A model that counts otherwise may have no embedding for these positions.
        with contextlib.suppress(NoCacheError):
            keys = _first_keys(model, padded | positions)
            if torch.allclose(keys, unaided, 1e-3, equal_nan=True):
                return rule
    raise NoCacheError("it numbers positions in a way of its own")


def _has_usual_loss(model: Any) -> bool:
    names = inspect.unwrap(type(model).forward).__code__.co_names
    usual = model.loss_type in (None, "ForCausalLM") and not hasattr(model, "_loss_function")
    return bool(model.can_generate() and usual and "loss_function" in names)


def survey(
    model: Any, example: Arguments, limit: int | None, encoded: Tensor | None = None
) -> tuple[Layout, list[Slot]]:
    """The layout of a step, and the slots of the attention to `encoded`."""
    prefix = "" if encoded is None else "decoder_"
    parameters = defaults_of(type(model))
    tokens = {
        prefix + name: example[prefix + name] for name in _PER_TOKEN if prefix + name in example
    }
    taken = {*tokens, *_ALWAYS_TAKEN, f"{prefix}attention_mask", f"{prefix}position_ids"}
    settings = {name: value for name, value in example.items() if name not in taken}
    for name, value in settings.items():
        if not is_setting(value):
            raise NoCacheError(f'it takes "{name}", which has no entry for each token')
    if not tokens or not {"past_key_values", f"{prefix}attention_mask"} <= parameters.keys():
        raise NoCacheError("it does not take tokens, an attention_mask and past_key_values")
    if any(value.dim() != 2 + name.endswith("embeds") for name, value in tokens.items()):
        raise NoCacheError("its tokens are not of the shape [batch, length]")

    context = {} if encoded is None else {"encoder_outputs": BaseModelOutput(encoded[:1])}  # type: ignore[arg-type]
    row = {name: value[:1, :2] for name, value in tokens.items()}
    output = dry_run(model, row | context | settings | {"use_cache": True}, model.device)
    cache = output.get("past_key_values")
    if cache is None:
        raise NoCacheError("it returns no past_key_values")
    crossed = isinstance(cache, EncoderDecoderCache)
    if crossed != (encoded is not None):
        raise NoCacheError("its cross-attention has no encoder")
    slots = slots_of(cache.self_attention_cache if crossed else cache)
    layout = Layout(
        prefix,
        {name: str(value.dtype).removeprefix("torch.") for name, value in tokens.items()},
        position_rule(model, prefix, context),
        keeps="logits_to_keep" in parameters,
        shifts_labels=_has_usual_loss(model) and "aux_loss" not in output,
        exact=not model._can_compile_fullgraph,
        slots=slots,
        limit=limit or table_limit(model, decoder=True),
        settings=settings,
        output=classes.lineage(type(output), ModelOutput),
    )
    return layout, slots_of(cache.cross_attention_cache) if crossed else []
