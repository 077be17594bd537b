"""Models before optimization: read from ONNX, or defined node by node."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from typing import Any, Protocol, overload

import numpy as np

from burnish import _arguments as check
from burnish import _core, _frameworks
from burnish._core import Value
from burnish._errors import InputError
from burnish._records import PluginInfo


def _is_dtype(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, np.generic)
    return isinstance(value, np.dtype) or str(type(value)) == "<class 'torch.dtype'>"


def _dtype_name(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not _is_dtype(value):
        raise InputError(f'{value!r} is not an element type; give one such as "float32"')
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    return str(value).removeprefix("torch.")


def _axis(what: str, value: Any) -> int | str:
    if isinstance(value, str):
        return value
    return -1 if value is None or value == -1 else check.count(what, value, bits=63)


def _int64(name: str, value: Any) -> int:
    if not -(2**63) <= value < 2**63:
        raise InputError(f'the attribute "{name}" holds {value}, which does not fit in int64')
    return int(value)


def _attribute(name: str, value: Any) -> tuple[str, object, object]:
    """Its kind, its value as the library takes it, and what holds a tensor's memory."""
    if isinstance(value, str | bytes):
        return "text", value.encode() if isinstance(value, str) else value, None
    if isinstance(value, numbers.Integral | np.bool_):
        return "integer", _int64(name, value), None
    if isinstance(value, numbers.Real):
        return "real", float(value), None
    if isinstance(value, Network):
        return "graph", value._native, None
    if _is_dtype(value):
        return "dtype", _dtype_name(value), None
    if not isinstance(value, Sequence):
        return "tensor", *_frameworks.borrow(name, value)[:2]
    if all(isinstance(item, numbers.Integral) for item in value):
        return "integers", [_int64(name, item) for item in value], None
    if all(isinstance(item, numbers.Real) for item in value):
        return "reals", [float(item) for item in value], None
    if all(isinstance(item, str) for item in value):
        return "texts", list(value), None
    raise InputError(f'the attribute "{name}" must be a list of numbers or of strings')


class Network:
    """A trained model, before any optimization.

    `Network(opset)` is an empty one, whose operators mean what they do in that version of ONNX's
    operator set. `burnish.build` checks its types and shapes.
    """

    def __init__(self, opset: int) -> None:
        self._native = _core.Network(check.count("opset", opset))

    @classmethod
    def _wrap(cls, native: _core.Network) -> Network:
        network = cls.__new__(cls)
        network._native = native
        return network

    @classmethod
    def from_onnx(cls, path: check.Path) -> Network:
        """Maps an ONNX file and its external data, which must not change while in use."""
        return cls._wrap(_core.Network.from_onnx(check.path("the model", path)))

    @classmethod
    def from_onnx_bytes(cls, model: bytes) -> Network:
        """Takes a serialized ModelProto that holds all of its weights."""
        return cls._wrap(_core.Network.from_onnx_bytes(model))

    def __copy__(self) -> Network:
        return self._wrap(self._native.copy())

    def add_input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Value:
        """An axis is a size, None if it varies, or a name. Axes of one name have one size."""
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise InputError(f'the shape of "{name}" must be like ("batch", 3), not {shape!r}')
        axes = [_axis(f'each size of "{name}"', axis) for axis in shape]
        return self._native.add_input(check.text("the name", name), _dtype_name(dtype), axes)

    def add_constant(self, array: Any) -> Value:
        """Borrows an array with any strides, on the host or on a GPU.

        It must not change before `build` returns, nor while an engine that borrows it lives.
        """
        borrowed = _frameworks.borrow("constant", array)
        if borrowed.framework is _frameworks.TORCH:
            # `module.to()` gives a parameter other memory and frees the old, unless this holds it.
            borrowed = _frameworks.borrow("constant", array.detach())
        return self._native.add_constant(borrowed.view, borrowed.owner)

    def _value(self, given: Any) -> Value:
        if given is None:
            return Value._omitted()
        return given if isinstance(given, Value) else self.add_constant(given)

    @overload
    def add_node(
        self, op: str, inputs: Sequence[Any], /, *, outputs: int, name: str = "", **attributes: Any
    ) -> tuple[Value, ...]: ...

    @overload
    def add_node(
        self,
        op: str,
        inputs: Sequence[Any],
        /,
        *,
        outputs: None = None,
        name: str = "",
        **attributes: Any,
    ) -> Value: ...

    def add_node(
        self,
        op: str,
        inputs: Sequence[Any],
        /,
        *,
        outputs: int | None = None,
        name: str = "",
        **attributes: Any,
    ) -> Value | tuple[Value, ...]:
        """Adds an ONNX node, and returns its output, or a tuple of as many as `outputs`.

        Args:
            op: "Name" in the default domain, and else "domain.Name".
            inputs: Each is a Value, an array for `add_constant`, or None to omit an optional one.
            name: What errors and layers call the node, and what `layer_precisions` matches.
            attributes: Numbers, strings, lists of either, arrays, NumPy or torch element types, and
                networks from `subgraph`. One that is None is left out.
        """
        if not isinstance(inputs, list | tuple):
            raise InputError(f"the inputs of {op} must be a list, not {type(inputs).__name__}")
        values = self._native.add_node(
            check.text("the operator", op),
            [self._value(given) for given in inputs],
            1 if outputs is None else check.count("outputs", outputs, bits=20),
            {key: _attribute(key, item) for key, item in attributes.items() if item is not None},
            check.text("the name", name),
        )
        return values[0] if outputs is None else tuple(values)

    def add_output(self, name: str, value: Any) -> None:
        self._native.add_output(check.text("the name", name), self._value(value))

    def subgraph(self) -> Network:
        """An empty body for an If, a Loop or a Scan. Its nodes may read this network's values."""
        return self._wrap(self._native.subgraph())


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...  # noqa: N802


Model = check.Path | bytes | ModelProto | Network


def native_network(model: object) -> _core.Network:
    if isinstance(model, Network):
        # Another thread may go on adding to it while the build runs.
        return model._native.copy()
    if isinstance(model, str | os.PathLike):
        return _core.Network.from_onnx(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return _core.Network.from_onnx_bytes(bytes(model))
    if hasattr(model, "SerializeToString"):
        return _core.Network.from_onnx_bytes(model.SerializeToString())
    raise InputError(
        f"cannot build from a {type(model).__name__}; pass an ONNX file's path or bytes, an "
        "onnx.ModelProto or a burnish.Network (torch.onnx.export converts a PyTorch module)"
    )


def load_plugin(path: check.Path) -> PluginInfo:
    """Adds the operators of a shared library to this process. Loading it again does nothing."""
    name, version, operators = _core.load_plugin(check.path("the plugin", path))
    return PluginInfo(name, version, tuple(operators))
