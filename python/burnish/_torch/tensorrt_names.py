"""What a script needs after `import burnish as torch_tensorrt`, besides `compile` and `Input`."""

from __future__ import annotations

import enum
import types
from typing import Any

from burnish import _arguments as check
from burnish._errors import UnsupportedError
from burnish._speedster import save_model
from burnish._torch.api import compile as compile_any


class dtype(enum.Enum):  # noqa: N801
    """Element types under Torch-TensorRT's names. A torch dtype serves as well."""

    float16 = half = fp16 = f16 = "float16"
    bfloat16 = bf16 = "bfloat16"
    float32 = float = fp32 = f32 = "float32"
    float64 = double = fp64 = f64 = "float64"
    float8_e4m3fn = float8 = fp8 = f8 = "float8_e4m3fn"
    int8 = i8 = "int8"
    uint8 = u8 = "uint8"
    int32 = int = i32 = "int32"
    int64 = long = i64 = "int64"
    bool = b = "bool"


class Device:
    """A GPU, as `Device("cuda:1")` or `Device(gpu_id=1)`."""

    def __init__(
        self,
        name: str | None = None,
        *,
        gpu_id: int = 0,
        dla_core: int = -1,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if dla_core >= 0 or str(name).startswith("dla"):
            raise UnsupportedError("Burnish does not run on a DLA; name a GPU")
        self._name = name or f"cuda:{gpu_id}"

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"


def save(
    module: Any,
    file_path: check.Path,
    *,
    output_format: str = "",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    retrace: bool = False,
) -> None:
    """Saves a compiled module as a folder, for `burnish.load`. It needs none of the keywords."""
    save_model(module, file_path)


dynamo = types.SimpleNamespace(compile=compile_any)
