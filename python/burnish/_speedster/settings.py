"""Checks the arguments of `optimize_model` that say how to search."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from burnish import _arguments as check
from burnish._core import available_devices
from burnish._errors import DeviceError, InputError
from burnish._speedster.metrics import Metric

COMPILERS = (
    "bladedisc", "deepsparse", "faster_transformer", "intel_neural_compressor", "onnx_tensor_rt",
    "onnx_tvm", "onnxruntime", "openvino", "tensor_rt", "tflite", "torch_dynamo", "torch_neuron",
    "torch_tensor_rt", "torch_tvm", "torch_xla", "torchscript", "tvm", "xla",
)  # fmt: skip
COMPRESSORS = ("intel_pruning", "sparseml")

BUILD_OPTIONS = (
    "disabled_libraries",
    "layer_precisions",
    "memory_budget",
    "optimization_level",
    "progress",
    "threads",
    "timing_cache",
    "weights",
    "workspace_limit",
)
_SPEEDSTER_KEYWORDS = (
    "batch_size", "config_file", "device", "dynamic_info", "ignore_compilers", "ignore_compressors",
    "metric", "metric_drop_ths", "optimization_time", "store_latencies", "tokenizer",
    "tokenizer_args", "quantize",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    """`threshold` is 0 if no lower precision is allowed. `build` holds options of `build`."""

    threshold: float
    metric: Metric
    constrained: bool
    device: str
    build: Mapping[str, Any]
    quantize: str | None = None


def threshold_of(value: Any) -> float:
    if value is None:
        return 0.0
    if not isinstance(value, numbers.Real) or math.isnan(value) or value < 0:
        raise InputError(f"metric_drop_ths must be a number from 0 up, or None, not {value!r}")
    return float(value)


def is_constrained(optimization_time: object) -> bool:
    name = getattr(optimization_time, "value", optimization_time)
    if name not in ("constrained", "unconstrained"):
        raise InputError(
            f'optimization_time must be "constrained" or "unconstrained", not {optimization_time!r}'
        )
    return name == "constrained"


def device_of(asked: object, home: str = "cpu") -> str:
    """Gives "cpu" or "cuda:N". A GPU without a number is the model's `home`, or else the first."""
    name = "auto" if asked is None else str(asked).lower()
    if name == "cpu":
        return name
    match = re.fullmatch(r"auto|(?:gpu|cuda)(?::(\d+))?", name)
    if not match:
        raise InputError(f'device must be "cpu", "gpu", "cuda", "gpu:N" or "cuda:N", not {asked!r}')
    present = available_devices()
    if name == "auto" and present == ["cpu"] and home == "cpu":
        return "cpu"
    default = home if home.startswith("cuda:") else "cuda:0"
    device = f"cuda:{int(match[1])}" if match[1] else default
    if device not in present:
        raise DeviceError(f"there is no usable {device}; the devices here are {', '.join(present)}")
    return device


def device_for(asked: object, saved: str) -> str:
    """Where to load a model that was saved from the device `saved`."""
    return saved if asked is None and saved in available_devices() else device_of(asked)


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f'; did you mean "{nearest[0]}"?' if nearest else f"; use any of {', '.join(known)}"


def build_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in keywords:
        if name not in BUILD_OPTIONS:
            hint = _suggestion(name, (*_SPEEDSTER_KEYWORDS, *BUILD_OPTIONS))
            raise InputError(f'optimize_model has no argument "{name}"{hint}')
    for name in ("optimization_level", "threads", "memory_budget", "workspace_limit"):
        check.count(name, keywords.get(name, 0), bits=63)
    if keywords.get("optimization_level", 0) > 5:
        raise InputError(f"optimization_level must be 0 to 5, not {keywords['optimization_level']}")
    if keywords.get("weights", "auto") not in ("auto", "copy", "borrow"):
        raise InputError(f'weights must be "auto", "copy" or "borrow", not {keywords["weights"]!r}')
    check.path("timing_cache", keywords.get("timing_cache") or "")
    return dict(keywords)


def _names(what: str, value: object, known: tuple[str, ...]) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = [getattr(item, "value", item) for item in value]
    names = [] if value is None else check.texts(what, value)
    for name in names:
        if name.lower().replace(" ", "_") not in known:
            raise InputError(f'{what}: Speedster has no "{name}"{_suggestion(name, known)}')
    return names


def notes_on_unused(compilers: object, compressors: object, config_file: object) -> list[str]:
    notes = []
    if names := _names("ignore_compilers", compilers, COMPILERS):
        notes.append(
            f"ignore_compilers ({', '.join(names)}) changes nothing: Burnish is the only compiler."
        )
    if names := _names("ignore_compressors", compressors, COMPRESSORS):
        notes.append(
            f"ignore_compressors ({', '.join(names)}) changes nothing: Burnish does not prune."
        )
    if config_file is not None:
        notes.append("config_file is not read: it sets up pruning, and Burnish does not prune.")
    return notes
