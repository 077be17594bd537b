"""Speedster's entry point."""

from __future__ import annotations

import json
import logging
import os
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from burnish import _arguments as check
from burnish._calibration import check_use
from burnish._errors import InputError
from burnish._frameworks import is_instance
from burnish._speedster import axes, metrics, records, settings
from burnish._speedster.onnx_subject import OnnxSubject
from burnish._speedster.report import OptimizationReport, as_json, speedster_latencies
from burnish._speedster.request import Outcome, Request
from burnish._speedster.search import search

_log = logging.getLogger("burnish")


def _optimize_onnx(path: check.Path, request: Request) -> Outcome:
    data = request.samples()
    varying = axes.resolve(request.dynamic_info, data)
    subject = OnnxSubject(pathlib.Path(path), data.example, varying, request.settings)
    model, comparison = search(subject, data, request.settings)
    return Outcome(model or subject.original, (comparison,))


def _route(model: Any) -> tuple[Callable[[Any, Request], Outcome], str]:
    """The function for this kind of model, and the device that holds the model."""
    if isinstance(model, str | os.PathLike):
        return _optimize_onnx, "cpu"
    if is_instance(model, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"):
        from burnish._speedster.pipelines import optimize_pipeline

        return optimize_pipeline, str(model.device)
    if is_instance(model, "torch.nn", "Module"):
        from burnish._speedster.modules import optimize_module
        from burnish._speedster.placement import home_of

        return optimize_module, home_of(model)
    raise InputError(
        f"cannot optimize a {type(model).__name__}; pass a torch module, a Hugging Face model, a "
        "diffusers pipeline or an ONNX file's path (tf2onnx converts a TensorFlow model)"
    )


def _latencies_file(asked: object, model: object) -> pathlib.Path | None:
    if isinstance(asked, str | os.PathLike):
        path = pathlib.Path(asked)
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"store_latencies: {path} is not a file in an existing folder")
        return path
    is_path = isinstance(model, str | os.PathLike)
    name = pathlib.Path(model).stem if is_path else type(model).__name__  # type: ignore[arg-type]
    return pathlib.Path(f"{name}_latencies_{os.urandom(5).hex()}.json") if asked else None


def _store_latencies(report: OptimizationReport, path: pathlib.Path) -> None:
    content = {"version": 1, "optimizations": speedster_latencies(report), **as_json(report)}
    try:
        path.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        _log.warning("the latencies were not stored: %s", error)  # The model is worth more.
    else:
        print(f"The latencies are in {path}", flush=True)


def optimize_model(
    model: Any,
    input_data: Iterable[Any] | Sequence[Any],
    metric_drop_ths: float | None = 0.01,
    metric: str | Callable[[Any, Any, Any], Any] | None = None,
    optimization_time: str = "constrained",
    dynamic_info: Mapping[str, Any] | None = None,
    ignore_compilers: Sequence[str] | None = None,
    store_latencies: bool | check.Path = False,
    device: Any = None,
    *,
    tokenizer: Any = None,
    tokenizer_args: Mapping[str, Any] | None = None,
    batch_size: int = 1,
    ignore_compressors: Sequence[str] | None = None,
    config_file: check.Path | None = None,
    quantize: str | None = None,
    **options: Any,
) -> Any:
    """Returns the fastest form of `model` that passes the metric, and prints what was measured.

    The result is called like `model`, which is left as it was.

    Args:
        model: A torch module, a Hugging Face model, a diffusers pipeline or an ONNX file's path.
        input_data: `((input, ...), label)` pairs, a DataLoader, tokenizer outputs, strings for
            `tokenizer`, or a pipeline's prompts.
        metric_drop_ths: The most that the metric may drop. 0 or None allows no lower precision.
        metric: "numeric_precision", "accuracy", "relative_error", or a function of (original,
            optimized, label) that is called for each output tensor.
        optimization_time: "constrained" skips what is slow to build, and "unconstrained" does not.
        dynamic_info: `{"inputs": [...]}`, with a dict for each input tensor from an axis to a
            name, or to a dict of "name", "min_val", "opt_val" and "max_val".
        ignore_compilers: Accepted with a note, as are `ignore_compressors` and `config_file`.
        store_latencies: Whether to write the results as JSON, or the file to write them to.
        device: "cpu", "gpu", "cuda", "gpu:N" or "cuda:N". The default is a GPU if there is one.
        tokenizer: Encodes strings, `batch_size` at a time, with `tokenizer_args`.
        quantize: "int8", "fp8", "int8-weights" or "int4-weights", to try that one. Without it,
            only "unconstrained" tries them.
        **options: `build`'s disabled_libraries, layer_precisions, memory_budget,
            optimization_level, progress, threads, timing_cache, weights and workspace_limit.
    """
    optimize, home = _route(model)
    threshold, asked_metric = settings.threshold_of(metric_drop_ths), metrics.resolve(metric)
    chosen = settings.Settings(
        threshold,
        asked_metric if threshold else metrics.NUMERIC_PRECISION,
        settings.is_constrained(optimization_time),
        settings.device_of(device, home),
        settings.build_options(options),
        quantize,
    )
    check_use(quantize, None, "mse")
    notes = settings.notes_on_unused(ignore_compilers, ignore_compressors, config_file)
    if chosen.metric is not asked_metric:
        notes.append(f"With no drop allowed, {chosen.metric.name} stands in for the metric.")
    if check.count("batch_size", batch_size) == 0:
        raise InputError("batch_size must be at least 1")
    latencies_file = _latencies_file(store_latencies, model)

    scratch = tempfile.mkdtemp(prefix="burnish-")
    try:
        cache = options.get("timing_cache") or os.path.join(scratch, "timing.cache")
        chosen = replace(chosen, build={**chosen.build, "timing_cache": cache})
        request = Request(input_data, tokenizer, tokenizer_args, batch_size, dynamic_info, chosen)
        outcome = optimize(model, request)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    # A result may build further engines later, with the options that it was given.
    weakref.finalize(outcome.model, shutil.rmtree, scratch, ignore_errors=True)

    report = OptimizationReport(
        chosen.device, chosen.metric.name, threshold, outcome.networks, (*notes, *outcome.notes)
    )
    records.remember(outcome.model, records.Record(report, outcome.example, outcome.axes))
    print(report, flush=True)
    if latencies_file:
        _store_latencies(report, latencies_file)
    return outcome.model
