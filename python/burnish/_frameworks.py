"""Reads and makes the arrays of NumPy, PyTorch and any other DLPack library, without copies."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from burnish import _core
from burnish._core import Array
from burnish._errors import InputError, OutOfMemoryError

HOST = -1
_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_LEGACY_STREAM = 1
_NOT_IN_NUMPY = ("bfloat16", "int4", "uint4", "int2", "uint2")
_NARROW_FLOATS = ("float8_", "float6_", "float4_")


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`, which it cannot be unless the module is imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


class Framework(Protocol):
    """One library's arrays. `gpu` is a CUDA device index, or HOST."""

    def borrow(self, value: Any, stream: int) -> tuple[Array, object]:
        """Returns a view that is ready on `stream`, and the object that holds its memory."""

    def empty(
        self, engine: _core.Engine, gpu: int, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, int]:
        """Returns a new array on the engine's device, and its address."""

    def adopt(self, array: Array) -> Any:
        """Wraps host memory that the library allocated."""


class _DLPack:
    def borrow(self, value: Any, stream: int) -> tuple[Array, object]:
        on_gpu = value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
        options = {"stream": stream or _DLPACK_LEGACY_STREAM} if on_gpu else {}
        try:
            capsule = value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # The producer is older than DLPack 1.0.
            capsule = value.__dlpack__(**options)
        array = Array._from_capsule(capsule)
        return array, array

    def empty(
        self, engine: _core.Engine, gpu: int, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, int]:
        array = engine.allocate(dtype, shape)
        return array, array.address

    def adopt(self, array: Array) -> Any:
        return array


@functools.cache
def numpy_dtype(name: str) -> Any:
    if name not in _NOT_IN_NUMPY and not name.startswith(_NARROW_FLOATS):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise InputError(
            f"NumPy has no {name}; install ml_dtypes, pass torch tensors, or build with "
            'io_formats={"NAME": "float32"}'
        ) from None
    return np.dtype(getattr(ml_dtypes, name))


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name` alone takes several microseconds."""
    return dtype.name


class _NumPy:
    def borrow(self, value: Any, stream: int) -> tuple[Array, object]:
        array = np.asarray(value)
        size, flags = array.itemsize or 1, array.flags
        in_place = array.dtype.isnative and flags.aligned
        if not in_place or any(stride % size for stride in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        view = Array._borrow(
            array.ctypes.data,
            _numpy_name(array.dtype),
            array.shape,
            [stride // size for stride in array.strides],
            HOST,
            array is not value or not flags.writeable,
        )
        return view, array

    def empty(
        self, engine: _core.Engine, gpu: int, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, int]:
        if gpu != HOST:
            return DLPACK.empty(engine, gpu, dtype, shape)
        try:
            array = np.empty(shape, numpy_dtype(dtype))
        except MemoryError as error:
            raise OutOfMemoryError(f"an output does not fit: {error}; use smaller inputs") from None
        return array, array.ctypes.data

    def adopt(self, array: Array) -> Any:
        return array._numpy().view(numpy_dtype(array.dtype))


@functools.cache
def _torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class _Torch:
    """Skips DLPack, whose handshake costs more than a small model's whole enqueue."""

    @functools.cached_property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    def borrow(self, value: Any, stream: int) -> tuple[Array, object]:
        if not (value.is_cuda or value.is_cpu) or value.layout is not self._torch.strided:
            raise InputError(
                f"it is a {value.layout} tensor on {value.device}; pass a dense one on the CPU or "
                "a CUDA device"
            )
        tensor = value.resolve_neg() if value.is_neg() else value
        view = Array._borrow(
            tensor.data_ptr(),
            _torch_name(tensor.dtype),
            tensor.shape,
            tensor.stride(),
            tensor.get_device(),
            tensor is not value,
        )
        return view, tensor

    def empty(
        self, engine: _core.Engine, gpu: int, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, int]:
        device = "cpu" if gpu == HOST else f"cuda:{gpu}"
        tensor = self._torch.empty(shape, dtype=self._dtype(dtype), device=device)
        return tensor, tensor.data_ptr()

    def adopt(self, array: Array) -> Any:
        return self._torch.from_dlpack(array).view(self._dtype(array.dtype))

    def _dtype(self, name: str) -> Any:
        dtype = getattr(self._torch, name, None)
        if dtype is None:
            raise InputError(
                f"PyTorch has no {name}; pass NumPy arrays, or build with "
                'io_formats={"NAME": "float32"}'
            )
        return dtype

    def has_on_device(self, value: Any, gpu: int) -> bool:
        kind: type = type(value)
        return _own_framework(kind) is self and value.get_device() == gpu

    def current_stream(self, gpu: int) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(gpu))

    def is_capturing(self) -> bool:
        return bool(self._torch.cuda.is_current_stream_capturing())


NUMPY = _NumPy()
TORCH = _Torch()
DLPACK = _DLPack()


class Borrowed(NamedTuple):
    view: Array
    owner: object
    framework: Framework


@functools.cache
def _own_framework(kind: type) -> Framework | None:
    if issubclass(kind, np.ndarray | np.generic):
        return NUMPY
    torch = sys.modules.get("torch")
    return TORCH if torch is not None and issubclass(kind, torch.Tensor) else None


def _framework_of(value: object) -> Framework:
    kind: type = type(value)
    if framework := _own_framework(kind):
        return framework
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return DLPACK
    raise InputError(
        f"it is a {kind.__name__}; pass a NumPy array, a torch tensor or a DLPack array"
    )


def borrow(name: str, value: object, stream: int = 0) -> Borrowed:
    try:
        framework = _framework_of(value)
        return Borrowed(*framework.borrow(value, stream), framework)
    except InputError as error:
        raise InputError(f'"{name}": {error}') from None


def leading(arrays: Sequence[Borrowed], gpu: int) -> tuple[Framework, bool]:
    """Picks the framework for the outputs, and says whether it has an input on the device."""
    for array in arrays:
        if array.view._gpu == gpu:
            return array.framework, True
    return (arrays[0].framework if arrays else NUMPY), False
