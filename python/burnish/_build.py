"""Building, calibrating and loading."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from burnish import _arguments as check
from burnish import _core
from burnish._arguments import Path, Ranges
from burnish._calibration import (
    PERCENTILE,
    Calibration,
    Samples,
    add_samples,
    check_use,
    known_ranges,
)
from burnish._engine import Engine
from burnish._errors import InputError
from burnish._network import Model, native_network
from burnish._options import native_options
from burnish._progress import Progress, reporting
from burnish._records import LiftedLayer


def build(
    model: Model,
    *,
    device: str = "auto",
    precision: str | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    io_formats: Mapping[str, str] | None = None,
    padded_outputs: Sequence[str] = (),
    shapes: Ranges | Sequence[Ranges] | None = None,
    threads: int = 0,
    optimization_level: int = 3,
    workspace_limit: int = 1 << 30,
    timing_cache: Path | None = None,
    disabled_libraries: Sequence[str] = (),
    progress: Progress = True,
    weights: str = "auto",
    memory_budget: int = 0,
    in_place_outputs: Mapping[str, str] | None = None,
    quantize: str | None = None,
    calibration: Calibration | Samples | None = None,
    calibration_method: str = "mse",
    lifted_layers: Sequence[LiftedLayer] = (),
    reuse: Path | None = None,
    retune: bool = True,
    layer_tactics: Mapping[str, str] | None = None,
    tune_streams: int = 1,
) -> Engine:
    """Optimizes an ONNX model and tunes it for one device.

    Args:
        model: A path, a serialized model, an `onnx.ModelProto` or a `Network`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16" or "bf16". The default is the model's own types.
        layer_precisions: Precisions by node-name pattern. Later entries win.
        io_formats: By input or output name: a type, "chw", "hwc" or "type:layout".
        padded_outputs: Outputs whose size depends on data, to be padded with zeros to their
            bound. Each gets a further output "NAME_count" with its true size.
        shapes: By input name: a shape, or (min, opt, max). A list gives several profiles.
        threads: CPU threads. 0 means every core that the process may use.
        optimization_level: 0 times nothing. Each level up to 5 times more candidates.
        workspace_limit: The most scratch memory, in bytes, that one layer may use.
        timing_cache: A file of tuning results, read if it exists and then updated.
        disabled_libraries: Which of "cublaslt" and "cudnn" may not compete.
        progress: Whether a long build reports to standard error, or a function of
            (phase, done, total) to call instead. The function may raise to stop the build.
        weights: Whether to "copy" or "borrow" a Network's constants. "auto" copies if they fit.
        memory_budget: The most device memory to take, in bytes. 0 means what is free.
        in_place_outputs: By output name, the input whose memory it overwrites.
        quantize: "int8", "fp8", "int8-weights" or "int4-weights". Nodes that `layer_precisions`
            matches are left out of it.
        calibration: What "int8" and "fp8" need: an iterable of input dicts, a folder of .npy or
            .npz files, a `Calibration`, or the path of a calibration cache.
        calibration_method: As `calibrate` takes it.
        lifted_layers: Nodes to leave out by their exact names, as the accuracy guard chose them.
        reuse: An earlier engine file. Its tactics compete again, and lose only to a clear win.
        retune: If false, the tactics of `reuse` are taken as they are.
        layer_tactics: By pattern of layer or node names, the tactic that those layers must take.
        tune_streams: How many runs will share the GPU at once. Above 1, tactics are chosen for
            their throughput together, and a run alone is slower.
    """
    check_use(quantize, calibration, calibration_method)
    network = native_network(model)
    with reporting(progress) as report:
        options = functools.partial(
            native_options,
            report,
            device=device,
            precision=precision,
            layer_precisions=layer_precisions,
            io_formats=io_formats,
            padded_outputs=padded_outputs,
            shapes=shapes,
            threads=threads,
            optimization_level=optimization_level,
            workspace_limit=workspace_limit,
            timing_cache=timing_cache,
            disabled_libraries=disabled_libraries,
            weights=weights,
            memory_budget=memory_budget,
            in_place_outputs=in_place_outputs,
            quantize=quantize,
            lifted_layers=lifted_layers,
            reuse=reuse,
            retune=retune,
            layer_tactics=layer_tactics,
            tune_streams=tune_streams,
        )
        ranges = known_ranges(calibration)
        if ranges is None:
            ranges = _measure(network, calibration, options(), calibration_method, PERCENTILE)
        return Engine(_core.build(network, options(calibration=ranges)))


def _measure(
    network: _core.Network,
    samples: object,
    options: _core.BuildOptions,
    method: str,
    percentile: float,
) -> Calibration:
    calibrator = _core.Calibrator(network, options, False)
    add_samples(calibrator, network, samples)
    return Calibration._of(calibrator.ranges(method, percentile))


def calibrate(
    model: Model,
    samples: Samples,
    *,
    method: str = "mse",
    percentile: float = PERCENTILE,
    device: str = "auto",
    io_formats: Mapping[str, str] | None = None,
    shapes: Ranges | Sequence[Ranges] | None = None,
    threads: int = 0,
    memory_budget: int = 0,
    progress: Progress = True,
) -> Calibration:
    """Runs the model on one sample after another, and returns the ranges that `build` needs.

    Args:
        samples: An iterable of dicts by input name, or a folder of .npy or .npz files.
        method: How a tensor is clipped: for the least squared error ("mse"), not at all
            ("minmax"), for the least divergence ("entropy"), or at a "percentile".
        percentile: The share of the magnitudes, in percent, that the last method keeps.

    The other arguments are those of `build`.
    """
    check_use(None, None, method)
    if not isinstance(percentile, int | float) or not 0 < percentile <= 100:
        raise InputError(f"percentile must be more than 0 and at most 100, not {percentile!r}")
    with reporting(progress) as report:
        options = native_options(
            report,
            device=device,
            io_formats=io_formats,
            shapes=shapes,
            threads=threads,
            memory_budget=memory_budget,
        )
        return _measure(native_network(model), samples, options, method, percentile)


def load(
    path: Path,
    *,
    device: str = "auto",
    tune: str = "missing",
    threads: int = 0,
    timing_cache: Path | None = None,
    progress: Progress = True,
    memory_budget: int = 0,
    allow_timing_only: bool = False,
) -> Engine | Any:
    """Loads an engine file onto any device. For a folder from `save`, it does as `load_model`.

    `tune` says what to do if the file holds no tuning for that device: time the "missing" layers,
    "never" time and take the cost model's guess, or raise an "error". An engine whose ranges were
    made up gives wrong results, and needs `allow_timing_only`. The other options are those of
    `build`.
    """
    if os.path.isdir(check.path("the engine", path)):
        from burnish._speedster import load_model

        return load_model(
            path,
            device=None if device == "auto" else device,
            tune=tune,
            threads=threads,
            timing_cache=timing_cache,
            progress=progress,
            memory_budget=memory_budget,
        )
    with reporting(progress) as report:
        native = _core.load(
            check.path("the engine", path),
            str(device),
            check.text("tune", tune),
            check.count("threads", threads),
            check.path("timing_cache", timing_cache or ""),
            report,
            check.count("memory_budget", memory_budget, bits=63),
            bool(allow_timing_only),
        )
    return Engine(native)
