"""Turns a trained network into a tuned inference engine, and runs it.

engine = burnish.build("model.onnx", precision="fp16")
outputs = engine.run({"x": x})
"""

from burnish import _core
from burnish._build import build, load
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
    PluginInfo,
    ShapeRange,
    TensorInfo,
)

__version__ = _core.version()

__all__ = [
    "Array",
    "BenchmarkResult",
    "BuildStats",
    "Context",
    "DeviceError",
    "Distribution",
    "Engine",
    "Error",
    "InputError",
    "LayerInfo",
    "Network",
    "OutOfMemoryError",
    "PluginInfo",
    "ShapeRange",
    "TensorInfo",
    "UnsupportedError",
    "Value",
    "available_devices",
    "build",
    "load",
    "load_plugin",
    "supported_operators",
]
