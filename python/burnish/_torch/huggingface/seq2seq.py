"""Encoder-decoders as three engines: the encoder, its result's keys and values, and a step."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from burnish._errors import InputError
from burnish._torch.huggingface.arguments import RECORDED, Arguments, by_name, take_tensor
from burnish._torch.huggingface.cache import check_kind, fill, numbered, tensors_of
from burnish._torch.huggingface.decoder import Decoder
from burnish._torch.huggingface.plain import Plain
from burnish._torch.module import CompiledModule

_OF_THE_WHOLE = ("labels", "use_cache", "past_key_values", "encoder_outputs", "logits_to_keep")
_DECODER_TOKENS = {"decoder_input_ids", "decoder_inputs_embeds"}
# Given nothing for the decoder, these decode their own input.
_DENOISERS = ("bart", "bigbird_pegasus", "led", "mbart", "mvp", "plbart")


def for_encoder(name: str) -> bool:
    return not name.startswith("decoder_") and name not in _OF_THE_WHOLE


def for_decoder(name: str) -> bool:
    return name.startswith("decoder_") or name in RECORDED or name == "logits_to_keep"


def ignores_mask(config: Any) -> bool:
    """Whisper takes a mask over its audio, but only `generate` reads it."""
    return bool(config.model_type == "whisper")


def _shifted_labels(model: Any, labels: torch.Tensor) -> torch.Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        ids: torch.Tensor = model.prepare_decoder_input_ids_from_labels(labels)
        return ids
    ids = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return ids.masked_fill(ids == -100, model.config.pad_token_id)


def _shifted_input(config: Any, ids: torch.Tensor) -> torch.Tensor:
    name = config.model_type
    shift = importlib.import_module(
        f"transformers.models.{name}.modeling_{name}"
    ).shift_tokens_right
    _, *special_tokens = inspect.signature(shift).parameters
    shifted: torch.Tensor = shift(ids, *(getattr(config, token) for token in special_tokens))
    return shifted


def implied_decoder_tokens(model: Any, arguments: Arguments) -> Arguments:
    """The decoder's tokens, if the call has none and the model would make them itself."""
    if arguments.keys() & _DECODER_TOKENS:
        return {}
    if "labels" in arguments:
        return {"decoder_input_ids": _shifted_labels(model, arguments["labels"])}
    ids = arguments.get("input_ids")
    if model.config.model_type in _DENOISERS and isinstance(ids, torch.Tensor):
        return {"decoder_input_ids": _shifted_input(model.config, ids)}
    return {}


def with_decoder_tokens(model: Any, example: Arguments) -> Arguments:
    """Completes an example that has only the encoder's inputs, as for `generate`."""
    example = example | implied_decoder_tokens(model, example)
    if example.keys() & _DECODER_TOKENS:
        return example
    first = next(value for value in example.values() if isinstance(value, torch.Tensor))
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return example | {"decoder_input_ids": first.new_full((len(first), 1), start, dtype=torch.long)}


class Encoder(nn.Module):
    """What `get_encoder` gives."""

    def __init__(self, kind: type, config: Any, plain: Plain) -> None:
        super().__init__()
        self.config, self.plain, self._kind = config, plain, kind
        self.main_input_name = next(iter(plain.interface.inputs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(self._kind, args, kwargs)
        if ignores_mask(self.config):
            arguments.pop("attention_mask", None)
        as_object = arguments.pop("return_dict", True)
        output = self.plain(self, arguments)
        return output if as_object else output.to_tuple()


class Seq2Seq:
    def __init__(self, encoder: Encoder, cross: CompiledModule, decoder: Decoder) -> None:
        self.encoder, self._cross, self.decoder = encoder, cross, decoder

    def _context(self, arguments: Arguments, encoded: torch.Tensor) -> dict[str, torch.Tensor]:
        context = {"encoded": encoded.to(self._cross.device)}
        if "attention_mask" in self.encoder.plain.interface.inputs:
            if "attention_mask" not in arguments:
                arguments["attention_mask"] = encoded.new_ones(encoded.shape[:2])
            context["attention_mask"] = take_tensor(
                arguments, "attention_mask", torch.long, self._cross.device
            )
        return context

    def __call__(self, model: Any, arguments: Arguments) -> Any:
        cache: Any = arguments.get("past_key_values")
        if cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        if not isinstance(cache, EncoderDecoderCache):
            raise InputError(
                f"past_key_values is a {type(cache).__name__}; pass an EncoderDecoderCache"
            )
        check_kind(cache.cross_attention_cache)
        encoder_arguments = {name: value for name, value in arguments.items() if for_encoder(name)}
        encoded = arguments.get("encoder_outputs")
        if encoded is None:
            encoded = self.encoder(**encoder_arguments)
        context = self._context(encoder_arguments, encoded[0])
        known = cache.is_updated.get(0) and cache.cross_attention_cache.get_seq_length() > 0
        cross = (
            tensors_of(cache.cross_attention_cache)
            if known
            else self._cross(encoded=context["encoded"])
        )

        labels = arguments.get("labels")
        own = {name: value for name, value in arguments.items() if for_decoder(name)}
        own |= implied_decoder_tokens(model, arguments)
        context |= numbered("cross", [each.to(self._cross.device) for each in cross])
        fields = self.decoder.step(own, cache.self_attention_cache, context)
        if not known:
            fill(cache.cross_attention_cache, cross)
            cache.is_updated = dict.fromkeys(range(len(cross) // 2), True)
        if labels is not None:
            logits = fields["logits"].flatten(0, 1)
            fields["loss"] = functional.cross_entropy(logits, labels.flatten().to(logits.device))
        use_cache = arguments.get("use_cache", getattr(model.config, "use_cache", True))
        return self.decoder.output(
            **fields,
            past_key_values=cache if use_cache else None,
            encoder_last_hidden_state=encoded[0],
            encoder_hidden_states=getattr(encoded, "hidden_states", None),
            encoder_attentions=getattr(encoded, "attentions", None),
        )
