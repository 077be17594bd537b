"""Turns a trained network into a tuned inference engine, and runs it.

engine = burnish.build("model.onnx", precision="fp16")
outputs = engine.run({"x": x})

fast = burnish.compile(module, (x,), precision="fp16")
"""

import importlib
from typing import TYPE_CHECKING, Any

from burnish import _core, _dynamo_backend
from burnish import logging as logging
from burnish._build import build, calibrate, load
from burnish._calibration import Calibration
from burnish._context import Context
from burnish._core import Array, Value, available_devices, supported_operators
from burnish._engine import Engine
from burnish._errors import DeviceError, Error, InputError, OutOfMemoryError, UnsupportedError
from burnish._network import Network, load_plugin
from burnish._records import (
    BenchmarkResult,
    BuildStats,
    Distribution,
    LayerInfo,
    LiftedLayer,
    PluginInfo,
    ShapeRange,
    TensorInfo,
    TensorRange,
)

if TYPE_CHECKING:
    from burnish._speedster import load_model as load_model
    from burnish._speedster import optimization_report as optimization_report
    from burnish._speedster import optimize_model as optimize_model
    from burnish._speedster import save_model as save_model
    from burnish._torch.api import compile as compile  # noqa: A004
    from burnish._torch.inputs import Input as Input
    from burnish._torch.module import CompiledModule as CompiledModule
    from burnish._torch.tensorrt_names import Device as Device
    from burnish._torch.tensorrt_names import dtype as dtype
    from burnish._torch.tensorrt_names import dynamo as dynamo
    from burnish._torch.tensorrt_names import save as save

# These are imported when first used, since they need PyTorch. `import *` leaves them out.
_LAZY = {
    "CompiledModule": "_torch.module",
    "Input": "_torch.inputs",
    "compile": "_torch.api",
    "load_model": "_speedster",
    "optimization_report": "_speedster",
    "optimize_model": "_speedster",
    "save_model": "_speedster",
    **dict.fromkeys(["Device", "dtype", "dynamo", "save"], "_torch.tensorrt_names"),
}

__version__ = _core.version()
_dynamo_backend.register()

__all__ = [
    "Array",
    "BenchmarkResult",
    "BuildStats",
    "Calibration",
    "Context",
    "DeviceError",
    "Distribution",
    "Engine",
    "Error",
    "InputError",
    "LayerInfo",
    "LiftedLayer",
    "Network",
    "OutOfMemoryError",
    "PluginInfo",
    "ShapeRange",
    "TensorInfo",
    "TensorRange",
    "UnsupportedError",
    "Value",
    "available_devices",
    "build",
    "calibrate",
    "load",
    "load_plugin",
    "supported_operators",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"burnish.{_LAZY[name]}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"burnish.{name} needs PyTorch; install it", name="torch"
        ) from None
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
