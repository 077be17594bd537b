"""The first half of a compilation: decides how to serve a model, and captures the parts."""

from __future__ import annotations

import copy
import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from burnish import _arguments as check
from burnish._progress import reporting
from burnish._torch.assemble import announce
from burnish._torch.capture import CaptureError
from burnish._torch.engines import with_less_memory
from burnish._torch.huggingface.arguments import Example, defaults_of
from burnish._torch.huggingface.cache_type import cache_type, with_cache_type
from burnish._torch.huggingface.model import CompiledTransformer, Description, assemble
from burnish._torch.huggingface.part import Part
from burnish._torch.huggingface.plain import capture_plain
from burnish._torch.huggingface.seq2seq import (
    for_decoder,
    for_encoder,
    ignores_mask,
    with_decoder_tokens,
)
from burnish._torch.huggingface.step_capture import (
    capture_cross_projection,
    capture_step,
    declared_ranges,
)
from burnish._torch.huggingface.survey import NoCacheError, dry_run, position_rule, survey
from burnish._torch.huggingface.twin import traceable_twin
from burnish._torch.module import CompiledModule
from burnish._torch.options import CompileOptions
from burnish._torch.sizes import Range

# How each part is called, as JSON, and the parts.
_Plan = tuple[dict[str, Any], dict[str, Part]]


@dataclass(frozen=True, eq=False)
class Draft:
    """Refers to the model's weights, and can be built any number of times."""

    description: Description
    parts: Mapping[str, Part]

    @property
    def uncached(self) -> str:
        """Why the model will have no cache, though it has in transformers, if that is so."""
        return str(self.description.calls.get("forward", {}).get("uncached", ""))

    def build(self, options: CompileOptions) -> CompiledTransformer:
        description, parts = self._at_precision(options)
        built: dict[str, CompiledModule] = {}
        with reporting(options.progress) as report:
            for name, part in parts.items():
                own = replace(
                    options, progress=report, layer_precisions=self._layers(name, options)
                )
                engines = [engine for module in built.values() for engine in module.engines]
                built[name] = part.build(with_less_memory(own, engines))
        model = assemble(description, built)
        model._report_to(options.progress)
        announce(model.report)
        return model

    def _at_precision(self, options: CompileOptions) -> tuple[Description, Mapping[str, Part]]:
        step, calls = self.parts.get("step"), self.description.calls
        if not (step and step.captured and (dtype := cache_type(step.captured, options))):
            return self.description, self.parts
        slots = [
            slot._replace(dtype=str(dtype).removeprefix("torch."))
            for slot in calls["step"]["slots"]
        ]
        description = replace(
            self.description, calls={**calls, "step": calls["step"] | {"slots": slots}}
        )
        return description, {
            **self.parts,
            "step": replace(step, captured=with_cache_type(step.captured, dtype)),
        }

    def _layers(self, name: str, options: CompileOptions) -> dict[str, str]:
        """Leaves out the patterns that are meant for another part."""
        part = self.parts[name]
        others = [each for each in self.parts.values() if each is not part]
        return {
            pattern: precision
            for pattern, precision in check.texts_by_name(
                "layer_precisions", options.layer_precisions
            ).items()
            if not any(each.has_layer(pattern) for each in others) or part.has_layer(pattern)
        }


def _token_ranges(ranges: Mapping[str, Sequence[Range]], names: Sequence[str]) -> dict[str, Range]:
    axes = next((ranges[name] for name in names if name in ranges), ())
    return dict(zip(("batch", "length"), axes, strict=False))


def _plan_decoder(twin: Any, example: Example, limit: int | None) -> _Plan:
    arguments, ranges = declared_ranges(twin, example)
    layout, _ = survey(twin, {n: value for n, value in arguments.items() if n != "labels"}, limit)
    if "labels" in arguments and not layout.shifts_labels:
        raise NoCacheError("the example has labels, and the model a loss of its own")
    step = capture_step(twin, layout, arguments, _token_ranges(ranges, list(layout.tokens)), {}, [])
    return {"step": asdict(layout)}, {"step": step}


def _plan_seq2seq(twin: Any, example: Example, limit: int | None) -> _Plan:
    arguments, ranges = declared_ranges(twin, example)
    arguments = with_decoder_tokens(twin, arguments)

    def encodes(name: str) -> bool:
        return for_encoder(name) and not (name == "attention_mask" and ignores_mask(twin.config))

    source = {name: value for name, value in arguments.items() if encodes(name)}
    found = dry_run(twin.get_encoder(), source, twin.device)[0]
    encoded = torch.zeros(found.shape, dtype=found.dtype, device=twin.device)
    own = {name: value for name, value in arguments.items() if for_decoder(name)}
    layout, cross_slots = survey(twin, own, limit, encoded)
    interface, encoder = capture_plain(twin, example.only(encodes), limit, encoder=True)
    context = {"encoded": encoded}
    if "attention_mask" in interface.inputs:
        mask = source.get("attention_mask", encoded[..., 0])
        context["attention_mask"] = torch.ones_like(mask, dtype=torch.long)
    declared = _token_ranges(ranges, list(source))
    declared.pop("length", None)
    parts = {
        "encoder": encoder,
        "cross": capture_cross_projection(twin, encoded),
        "step": capture_step(twin, layout, own, declared, context, cross_slots),
    }
    return {"encoder": asdict(interface), "step": asdict(layout)}, parts


def _plan_plain(twin: Any, example: Example, limit: int | None, uncached: str) -> _Plan:
    positions = None
    if twin.config.is_encoder_decoder and twin.can_generate() and not example.declares_shapes:
        example = replace(example, arguments=with_decoder_tokens(twin, example.arguments))
    elif (
        twin.can_generate()
        and {"past_key_values", "attention_mask"} <= defaults_of(type(twin)).keys()
    ):
        try:
            positions = position_rule(twin, "", {})
        except NoCacheError:
            positions = None
    interface, part = capture_plain(twin, example, limit, positions=positions, uncached=uncached)
    return {"forward": asdict(interface)}, {"forward": part}


def _has_cache(twin: Any, example: Example) -> bool:
    """Whether transformers would use one, for this call or to generate."""
    if twin.can_generate():
        return True
    config = twin.config
    wanted = example.arguments.get("use_cache", getattr(config, "use_cache", False))
    if not wanted or "past_key_values" not in defaults_of(type(twin)):
        return False
    try:
        output = dry_run(twin, declared_ranges(twin, example)[0], twin.device)
    except NoCacheError:
        return False
    # A classifier pools over the sequence, so it has no use for a cache.
    return output.get("past_key_values") is not None and "last_hidden_state" in output


def _plan(twin: Any, example: Example, limit: int | None) -> _Plan:
    reason = ""
    if _has_cache(twin, example):
        try:
            plan = _plan_seq2seq if twin.config.is_encoder_decoder else _plan_decoder
            return plan(twin, example, limit)
        except NoCacheError as error:
            reason = str(error)
        except CaptureError as error:
            reason = f"torch.export cannot capture it with one: {error.reason}"
    return _plan_plain(twin, example, limit, reason)


def capture_model(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: CompileOptions,
    dynamic_shapes: Any = None,
) -> Draft:
    """Of `options`, only `shapes` and `progress` count here. `model` is left as it was."""
    example = Example.of(model, args, kwargs or {}, dynamic_shapes, options.shapes)
    twin, limit = traceable_twin(model, bool(example.arguments.get("output_attentions")))
    with reporting(options.progress) as report:
        report("capturing", 0, 1)
        calls, parts = _plan(twin, example, limit)
        report("capturing", 1, 1)
    generation_config = copy.deepcopy(getattr(model, "generation_config", None))
    config = copy.deepcopy(model.config)
    return Draft(Description(type(model), config, generation_config, model.dtype, calls), parts)


def compile_model(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: CompileOptions,
    dynamic_shapes: Any = None,
) -> CompiledTransformer:
    with reporting(options.progress) as report:
        live = replace(options, progress=report)
        compiled = capture_model(model, args, kwargs, live, dynamic_shapes).build(live)
    if options.weights == "copy":
        gc.collect()  # The draft refers to the weights, in cycles.
    compiled._report_to(options.progress)
    return compiled
