"""The two ways to get an engine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from burnish import _arguments as check
from burnish import _core
from burnish._arguments import Path, Ranges
from burnish._engine import Engine
from burnish._network import Model, native_network
from burnish._progress import Progress, reporting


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
    """
    with reporting(progress) as report:
        native = _core.build(
            native_network(model),
            str(device),
            "model" if precision is None else check.text("precision", precision),
            list(check.texts_by_name("layer_precisions", layer_precisions).items()),
            check.texts_by_name("io_formats", io_formats),
            check.texts("padded_outputs", padded_outputs),
            check.profiles(shapes),
            check.count("threads", threads),
            check.count("optimization_level", optimization_level),
            check.count("workspace_limit", workspace_limit, bits=63),
            check.path("timing_cache", timing_cache or ""),
            check.texts("disabled_libraries", disabled_libraries),
            report,
            check.text("weights", weights),
            check.count("memory_budget", memory_budget, bits=63),
            check.texts_by_name("in_place_outputs", in_place_outputs),
        )
    return Engine(native)


def load(
    path: Path,
    *,
    device: str = "auto",
    tune: str = "missing",
    threads: int = 0,
    timing_cache: Path | None = None,
    progress: Progress = True,
    memory_budget: int = 0,
) -> Engine | Any:
    """Loads an engine file onto any device. For a folder from `save`, it does as `load_model`.

    `tune` says what to do if the file holds no tuning for that device: time the "missing" layers,
    "never" time and take the cost model's guess, or raise an "error". The other options are those
    of `build`.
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
        )
    return Engine(native)
