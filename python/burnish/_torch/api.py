"""`burnish.compile`: reads the example inputs and options, and picks the kind of model."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from burnish import logging as verbosity
from burnish._calibration import known_ranges
from burnish._dynamo_backend import backend
from burnish._errors import InputError
from burnish._frameworks import is_instance
from burnish._torch.compiler import compile_module
from burnish._torch.keywords import resolve_options
from burnish._torch.options import CompileOptions
from burnish._torch.recorder import Recorder
from burnish._torch.signature import declared_signature

_EXAMPLES = ("inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "debug")


def _names_arguments(module: Any, example: Mapping[Any, Any]) -> bool:
    """A dict is the keyword arguments, unless it can only be the first argument."""
    signature = declared_signature(module)
    try:
        signature.bind(**example)
    except TypeError:
        required = [p.name for p in signature.parameters.values() if p.default is p.empty]
        return len(required) != 1 or required[0] in example
    return True


def _example_call(module: Any, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if example is None:
        return (), {}
    if type(example) in (tuple, list):
        return tuple(example), {}
    if isinstance(example, Mapping) and callable(module) and not _names_arguments(module, example):
        return (example,), {}
    return ((), dict(example)) if isinstance(example, Mapping) else ((example,), {})


def compile(  # noqa: A001
    module: Any,
    example_inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    debug: bool = False,
    **options: Any,
) -> Any:
    """Returns a module that is called like `module`, and runs as engines. `module` is unchanged.

    Args:
        module: An `nn.Module`, a function, an `ExportedProgram`, a Hugging Face model or a
            diffusers pipeline.
        example_inputs: A tuple or list of positional arguments, a dict of keyword arguments, or
            one argument. A `burnish.Input` may stand for any tensor.
        kwarg_inputs: Keyword arguments to go with positional ones.
        dynamic_shapes: Which axes vary, as for `torch.export.export`.
        debug: Whether to log each step, and the report, to standard error.
        options: `device`, `precision`, `layer_precisions`, `shapes`, `quantize` and the others of
            `burnish.build`, where each sample of `calibration` has the form of the example;
            `min_block_size`, `torch_executed_ops`, `torch_executed_modules`,
            `require_full_compilation` and `dryrun`; and Torch-TensorRT's spellings.
    """
    if isinstance(example_inputs, str) and "inputs" in options:  # Torch-TensorRT's second is `ir`.
        options["ir"], example_inputs = example_inputs, None
    spellings = [example_inputs, options.pop("inputs", None), options.pop("arg_inputs", None)]
    examples = [example for example in spellings if example is not None]
    if len(examples) > 1:
        raise InputError("example_inputs, inputs and arg_inputs are one argument; give one")
    if options.get("ir") == "torch_compile" and not examples and kwarg_inputs is None:
        resolve_options(options, _EXAMPLES)
        return torch.compile(module, backend=backend, options={**options, "debug": debug})
    args, kwargs = _example_call(module, examples[0] if examples else None)
    kwargs |= kwarg_inputs or {}
    with verbosity.debug() if debug else contextlib.nullcontext():
        resolved = resolve_options(options, _EXAMPLES)

        def compiled(options: CompileOptions) -> Any:
            return _compiler_for(module)(module, args, kwargs, options, dynamic_shapes)

        if known_ranges(resolved.calibration) is None and not resolved.dryrun:
            recorder = Recorder()
            recording = compiled(replace(resolved, calibration=recorder))
            recorder.name_inputs(module, args, kwargs)
            _feed(recorder, recording, module, resolved.calibration, len(args))
            resolved = replace(resolved, calibration=recorder.finish(resolved.calibration_method))
        return compiled(resolved)


def _feed(recorder: Recorder, recording: Any, module: Any, samples: Any, positional: int) -> None:
    """A sample has the form of the example. Further arguments, such as labels, are dropped."""
    if isinstance(samples, str | os.PathLike) or not isinstance(samples, Iterable):
        raise InputError(f"calibration is {samples!r}; give an iterable of inputs like the example")
    lone = isinstance(samples, Mapping | torch.Tensor)
    with torch.no_grad():
        for number, sample in enumerate([samples] if lone else samples):
            args, kwargs = _example_call(module, sample)
            try:
                args = args[: positional or None]
                recorder.name_inputs(module, args, kwargs)
                recording(*args, **kwargs)
            except InputError as error:
                reason = re.sub(r"^sample \d+: ", "", str(error))
                raise InputError(f"sample {number}: {reason}") from None


def _compiler_for(module: Any) -> Any:
    if is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        from burnish._torch.huggingface import compile_model

        return compile_model
    if is_instance(module, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"):
        from burnish._torch.pipelines import compile_pipeline

        return compile_pipeline
    return compile_module
