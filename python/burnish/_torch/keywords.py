"""Checks the keywords of `burnish.compile`: its own, and Torch-TensorRT's."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from burnish import _arguments as check
from burnish._calibration import NEED_RANGES, check_use
from burnish._errors import InputError, UnsupportedError
from burnish._options import lifted
from burnish._torch.inputs import torch_dtype
from burnish._torch.options import CompileOptions, resolve_device

_log = logging.getLogger("burnish")

_OWN = [field.name for field in dataclasses.fields(CompileOptions)]
_RENAMED = {"workspace_size": "workspace_limit", "timing_cache_path": "timing_cache"}
_ACTING = ("ir", "enabled_precisions", "disable_tf32")
_FRONT_ENDS = ("default", "dynamo", "torch_compile", "fx", "ts", "torchscript")
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")

# Torch-TensorRT's keywords that change nothing here, and why.
_NOTED = {
    name: note
    for names, note in {
        "truncate_double truncate_long_and_double": "64-bit types are kept",
        "use_python_runtime": "there is one runtime",
        "use_explicit_typing": "the module's own types are used unless a precision is given",
        "use_fp32_acc": "accumulation is always in FP32",
        "version_compatible hardware_compatible": "a saved engine loads on any device and release",
        "make_refittable make_refitable immutable_weights refit refit_identical_engine_weights "
        "strip_engine_weights": "every compiled module can be refitted",
        "cache_built_engines reuse_cached_engines engine_cache_dir engine_cache_size "
        "custom_engine_cache": "timing_cache is what makes a second build fast",
        "offload_module_to_cpu": "the module is never moved, and its weights are read in place",
        "pass_through_build_failures": "a failed build always raises",
        "use_fast_partitioner assume_dynamic_shape_support enable_experimental_decompositions "
        "enable_resource_partitioning cpu_memory_budget": "there is one partitioner",
        "sparse_weights max_aux_streams num_avg_timing_iters engine_capability capability "
        "lazy_engine_init tiling_optimization_level l2_limit_for_tiling enable_weight_streaming "
        "dla_sram_size dla_local_dram_size dla_global_dram_size allow_shape_tensors": (
            "it is a setting of TensorRT's builder"
        ),
    }.items()
    for name in names.split()
}
_REFUSED = {
    "calibrator": 'pass the samples themselves, as quantize="int8", calibration=samples',
    **dict.fromkeys(
        ["io_formats", "padded_outputs", "in_place_outputs"],
        "a compiled module is called as the original is; it is an option of burnish.build",
    ),
}


def _several(value: Any) -> list[Any]:
    lone = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return [] if value is None else [value] if lone else list(value)


def _precision(enabled: Any) -> str | None:
    dtypes = set(map(torch_dtype, _several(enabled)))
    return "fp16" if torch.float16 in dtypes else "bf16" if torch.bfloat16 in dtypes else None


def _set_quantization(options: dict[str, Any], enabled: Any) -> None:
    narrow = [dtype for dtype in map(torch_dtype, _several(enabled)) if dtype.itemsize == 1]
    if narrow and "quantize" not in options:
        if "calibration" in options:
            options["quantize"] = "fp8" if narrow[0].is_floating_point else "int8"
        else:
            _log.warning(
                "enabled_precisions has %s, which needs samples as calibration=", narrow[0]
            )
    quantize, calibration = options.get("quantize"), options.get("calibration")
    check_use(quantize, calibration, options.get("calibration_method", "mse"))
    if quantize in NEED_RANGES and calibration is None:
        raise InputError(
            f'quantize="{quantize}" needs the range of each layer\'s input; give samples like the '
            "example as calibration=; int8-weights and int4-weights need none"
        )
    options["lifted_layers"] = lifted(options.get("lifted_layers", ()))


def _operator_name(given: Any) -> str:
    if isinstance(given, torch._ops.HigherOrderOperator):
        return f"higher_order.{given.__name__}"
    given = getattr(given, "_opoverload", given)  # What torch.library.custom_op returns.
    if not isinstance(given, str | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise InputError(
            f"torch_executed_ops has {given!r}; give an operator such as torch.ops.aten.relu"
        )
    return str(given).removeprefix("torch.ops.").replace("::", ".")


def _module_name(given: Any) -> str:
    if isinstance(given, type):
        return f"{given.__module__}.{given.__qualname__}"
    return check.text("each of torch_executed_modules", given)


def _check_known(name: str, also_known: Iterable[str]) -> None:
    if name in _REFUSED:
        raise UnsupportedError(f"{name} cannot be used: {_REFUSED[name]}")
    known = [*_OWN, *_RENAMED, *_ACTING, *_NOTED]
    if name not in known:
        near = difflib.get_close_matches(name, [*known, *also_known], n=1, cutoff=0.5)
        hint = f'did you mean "{near[0]}"?' if near else f"the options are {', '.join(_OWN)}"
        raise InputError(f'there is no option "{name}"; {hint}')


def _check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; give one of {', '.join(choices)}")


def _set(options: dict[str, Any], name: str, value: Any, spelling: str) -> None:
    if options.get(name) not in (None, value):
        raise InputError(f"{name} and {spelling} are one option, and they disagree; give one")
    options[name] = value


def _make_folder_for(cache: Any) -> None:
    """As Torch-TensorRT does. If that fails, the build says that the folder is missing."""
    with contextlib.suppress(OSError):
        Path(check.path("timing_cache_path", cache)).parent.mkdir(parents=True, exist_ok=True)


def resolve_options(keywords: Mapping[str, Any], also_known: Iterable[str] = ()) -> CompileOptions:
    """None stands for an option's default. What can be checked before a capture is checked here."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in keywords:
        if name in given or name not in _REFUSED:
            _check_known(name, also_known)
        if name in given and name in _NOTED:
            _log.info("%s has no effect: %s", name, _NOTED[name])
    _check_choice("ir", given.get("ir", "default"), _FRONT_ENDS)
    options = {name: value for name, value in given.items() if name in _OWN}
    for spelling, name in _RENAMED.items():
        if given.get(spelling):
            _set(options, name, given[spelling], spelling)
    if given.get("timing_cache_path"):
        _make_folder_for(given["timing_cache_path"])
    if precision := _precision(given.get("enabled_precisions")):
        _set(options, "precision", precision, "enabled_precisions")
    _set_quantization(options, given.get("enabled_precisions"))
    if "disable_tf32" in given and not given["disable_tf32"]:
        options.setdefault("precision", "tf32")
    if "device" in options:
        options["device"] = str(resolve_device(options["device"]))
    options["torch_executed_ops"] = tuple(
        map(_operator_name, _several(given.get("torch_executed_ops")))
    )
    options["torch_executed_modules"] = tuple(
        map(_module_name, _several(given.get("torch_executed_modules")))
    )
    resolved = CompileOptions(**options)
    layers = check.texts_by_name("layer_precisions", resolved.layer_precisions)
    for precision in filter(None, [resolved.precision, *layers.values()]):
        _check_choice("a precision", precision, ("model", *_PRECISIONS))
    _check_choice("weights", resolved.weights, ("auto", "copy", "borrow"))
    for name in (
        "threads",
        "optimization_level",
        "min_block_size",
        "workspace_limit",
        "memory_budget",
        "tune_streams",
    ):
        check.count(name, getattr(resolved, name), bits=63)
    return resolved
