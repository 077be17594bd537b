"""Burnish as an `onnx.backend`. This module needs the `onnx` package.

prepared = burnish.backend.prepare(model, "CUDA", precision="fp16")
(y,) = prepared.run([x])
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from burnish._build import build
from burnish._core import available_devices
from burnish._engine import Engine
from burnish._errors import InputError
from burnish._flat_model import FlatModel, gather, is_plain

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_MOST_ENGINES = 16


def _device_name(device: str) -> str | None:
    if cuda := re.fullmatch(r"cuda(?::(\d+))?", device.lower()):
        return f"cuda:{int(cuda[1] or 0)}"
    return "cpu" if device.lower() in ("cpu", "cpu:0") else None


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise InputError(f"the model takes {list(names)}, but {list(inputs)} were given")
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes {list(names)}, but {len(values)} values were given")
    return dict(zip(names, values, strict=True))


class BackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        graph = model.graph
        stored = {tensor.name for tensor in graph.initializer}
        stored.update(tensor.values.name for tensor in graph.sparse_initializer)
        self._model = model
        self._options = options
        self._inputs = [port for port in graph.input if port.name not in stored]
        self._outputs = list(graph.output)
        self._result = base.namedtupledict("Outputs", [port.name for port in graph.output])
        self._engines: dict[object, Engine] = {}
        self._engine = build(model, **options) if is_plain(self._inputs, graph.output) else None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs as a list or a dict, and gives the outputs by position and by name.

        A sequence is a list of arrays, and an empty optional is None.
        """
        if kwargs:
            raise InputError(f"run takes no options; pass {', '.join(kwargs)} to prepare")
        feeds = _by_name([port.name for port in self._inputs], inputs)
        if self._engine is not None:
            tensors = self._engine.run(feeds)
        else:
            flat = FlatModel(self._model, self._inputs, feeds)
            tensors = self._engine_for(flat).run(flat.feeds)
        return self._result(*(gather(port, tensors) for port in self._outputs))

    def _engine_for(self, flat: FlatModel) -> Engine:
        engine = self._engines.pop(flat.key, None) or build(flat.model, **self._options)
        self._engines = dict([*self._engines.items(), (flat.key, engine)][-_MOST_ENGINES:])
        return engine


class Backend(base.Backend):
    """Keyword arguments are those of `burnish.build`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has `device`: "CPU", "CUDA" or "CUDA:N"."""
        name = _device_name(device)
        return name == "cpu" or name in available_devices()

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Builds an engine.

        A model with sequences, optionals or unknown ranks at its edges is built when it is run, for
        the lengths and shapes of that call.
        """
        name = _device_name(device)
        if name is None:
            raise InputError(f'"{device}" is not a device; use "CPU", "CUDA" or "CUDA:N"')
        if not isinstance(model, onnx.ModelProto):
            raise InputError(f"the model must be an onnx.ModelProto, not {type(model).__name__}")
        # ONNX's test runner passes its own tolerances along with the backend's options.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(model, {"progress": False, **options, "device": name})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors. `opset_version` defaults to the operator's newest form."""
        feeds = _by_name([name for name in node.input if name], inputs)
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.pop("opset_version", None)
        if version is None and onnx.defs.has(node.op_type, node.domain):
            version = onnx.defs.get_schema(node.op_type, node.domain).since_version
        opsets = {"": onnx.defs.onnx_opset_version(), node.domain: version or 1}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, ports, results),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, feeds, device, **{"optimization_level": 0, **kwargs})


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
