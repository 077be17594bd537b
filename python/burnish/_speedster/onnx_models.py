"""Callable forms of an ONNX model: on a Burnish engine, and on ONNX Runtime."""

from __future__ import annotations

import os
import pathlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from burnish._engine import Engine
from burnish._errors import InputError
from burnish._speedster import tensors

_MODEL_FILE = "model.onnx"


def feeds(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs by name, from arguments in the file's order, keywords, or one dict."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        return feeds(names, [], {**args[0], **kwargs})
    if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
        given = f"{len(args)} by position" + (f" and {list(kwargs)} by name" if kwargs else "")
        raise InputError(f"the model takes the inputs {list(names)}, but was given {given}")
    return {**dict(zip(names, args, strict=False)), **kwargs}


class EngineModel:
    """Takes arrays by position or by name, and gives a tuple of the outputs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.input_names = [info.name for info in engine.inputs]

    def __repr__(self) -> str:
        return f"<an ONNX model on {self.engine!r}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self.engine.run(feeds(self.input_names, args, kwargs)).values())

    def varying_axes(self) -> dict[str, list[bool]]:
        return {info.name: [size < 0 for size in info.shape] for info in self.engine.inputs}

    def dtypes(self) -> set[str]:
        return {info.dtype for info in (*self.engine.inputs, *self.engine.outputs)}


class RuntimeModel:
    """The original on ONNX Runtime, called like an `EngineModel`."""

    def __init__(self, path: pathlib.Path, device: str, threads: int = 0) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = threads
        providers: list[Any] = ["CPUExecutionProvider"]
        if device != "cpu" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.partition(":")[2]}))
        self._path = path.resolve()
        self.session = onnxruntime.InferenceSession(os.fspath(path), options, providers=providers)
        self.device = device if "CUDAExecutionProvider" in self.session.get_providers() else "cpu"
        self.input_names = [info.name for info in self.session.get_inputs()]

    def __repr__(self) -> str:
        return f"<{self._path} on ONNX Runtime>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        inputs = feeds(self.input_names, args, kwargs)
        outputs = self.session.run(None, {name: tensors.as_numpy(x) for name, x in inputs.items()})
        like = next(iter(inputs.values()), None)
        if like is not None and tensors.is_torch(like):
            torch = sys.modules["torch"]
            outputs = tensors.mapped(lambda y: torch.from_numpy(y).to(like.device), outputs)
        return tuple(outputs)

    def varying_axes(self) -> dict[str, list[bool]]:
        return {
            info.name: [not isinstance(size, int) for size in info.shape]
            for info in self.session.get_inputs()
        }

    def dtypes(self) -> set[str]:
        edges = (*self.session.get_inputs(), *self.session.get_outputs())
        names = {info.type.removeprefix("tensor(").removesuffix(")") for info in edges}
        return {{"float": "float32", "double": "float64"}.get(name, name) for name in names}

    def write(self, folder: pathlib.Path) -> None:
        """ONNX Runtime writes the copy, since only a reader of the file knows its external data."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = os.fspath(folder / _MODEL_FILE)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{_MODEL_FILE}.data"
        )
        onnxruntime.InferenceSession(
            os.fspath(self._path), options, providers=["CPUExecutionProvider"]
        )

    @classmethod
    def read(cls, folder: pathlib.Path, device: str, threads: int) -> RuntimeModel:
        try:
            return cls(folder / _MODEL_FILE, device, threads)
        except ImportError:
            raise InputError(
                f"{folder} holds an original that ran fastest on ONNX Runtime; install "
                f'onnxruntime, or call burnish.build("{folder / _MODEL_FILE}")'
            ) from None
