"""An ONNX file under optimization. It needs no PyTorch."""

from __future__ import annotations

import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from burnish import _core
from burnish._build import build
from burnish._calibration import PERCENTILE, QUANTIZATIONS, Calibration, add_sample
from burnish._errors import InputError, OutOfMemoryError
from burnish._network import native_network
from burnish._options import native_options
from burnish._progress import reporting
from burnish._records import LiftedLayer, ShapeRange
from burnish._speedster import precisions, tensors
from burnish._speedster.axes import Axes, Axis
from burnish._speedster.guard import Measured
from burnish._speedster.onnx_models import EngineModel, RuntimeModel, feeds
from burnish._speedster.precisions import Precision
from burnish._speedster.samples import Sample
from burnish._speedster.search import Built, Model, reason_of
from burnish._speedster.settings import Settings

_NO_LIMIT = 2**63 - 1


class OnnxSubject:
    original: EngineModel | RuntimeModel

    def __init__(self, path: pathlib.Path, example: Sample, axes: Axes, settings: Settings) -> None:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file; pass an ONNX file's path, or a model")
        self.name = path.name
        self.notes: list[str] = []
        self.weight_bytes: int | None = None
        self.original_fits = True
        self._path, self._settings = path, settings
        self.original = self._on_onnx_runtime() or self._on_our_engine()
        self._inputs = feeds(self.original.input_names, example.args, example.kwargs)
        self._shapes = self._profile(axes)
        self.precision = self._own_precision()

    def _on_onnx_runtime(self) -> RuntimeModel | None:
        device = self._settings.device
        try:
            model = RuntimeModel(self._path, device, self._settings.build.get("threads", 0))
        except Exception as error:
            cause = "is not installed" if isinstance(error, ImportError) else "cannot load the file"
            detail = "" if isinstance(error, ImportError) else f" ({reason_of(error)})"
            self.notes.append(
                f"ONNX Runtime {cause}{detail}, so the original is Burnish's own FP32 engine."
            )
            return None
        self.backend = f"ONNX Runtime on {model.device}"
        self.original_fits = model.device == device
        return model

    def _on_our_engine(self) -> EngineModel:
        options: dict[str, Any] = {**self._settings.build, "layer_precisions": None}
        try:
            engine = build(self._path, device=self._settings.device, precision="fp32", **options)
        except OutOfMemoryError as error:
            if self._settings.device == "cpu":
                raise
            self.notes.append(f"The original was measured on the CPU: {reason_of(error)}")
            self.original_fits = False
            engine = build(self._path, device="cpu", precision="fp32", optimization_level=0)
        self.backend = f"Burnish FP32 on {engine.device}"
        return EngineModel(engine)

    def _profile(self, axes: Axes) -> dict[str, ShapeRange]:
        """What varies in the file stays free, and is tuned at the example's size."""
        if len(axes) != len(self._inputs) or not all(map(tensors.is_tensor, self._inputs.values())):
            raise InputError("each input of an ONNX model must be one array")
        in_file = self.original.varying_axes()
        profile = {}
        for (name, tensor), asked in zip(self._inputs.items(), axes, strict=True):
            varies = in_file[name] or [True] * tensor.ndim
            if len(varies) != tensor.ndim:
                raise InputError(
                    f'the input "{name}" of {self.name} has {len(varies)} axes, but the first '
                    f"sample's has the shape {tuple(tensor.shape)}"
                )
            if fixed := [position for position in asked if not varies[position]]:
                raise InputError(
                    f'axis {fixed[0]} of "{name}" is fixed in {self.name}, but varies in '
                    "dynamic_info or among the samples; export the model with that axis dynamic"
                )
            ranges = [
                asked.get(index) or Axis("", 0 if free else size, size, None if free else size)
                for index, (size, free) in enumerate(zip(tensor.shape, varies, strict=True))
            ]
            profile[name] = ShapeRange(
                tuple(axis.min for axis in ranges),
                tuple(axis.opt for axis in ranges),
                tuple(_NO_LIMIT if axis.max is None else axis.max for axis in ranges),
            )
        return profile

    def _own_precision(self) -> Precision:
        """That of the widest floats among the inputs and outputs."""
        known = [precisions.BY_DTYPE.get(dtype) for dtype in self.original.dtypes()]
        return max(filter(None, known), key=lambda each: each.bits, default=precisions.FP32)

    def bind(self, model: Model, sample: Sample) -> Callable[[], Any]:
        call = sample.mapped(tensors.as_numpy)
        return lambda: model(*call.args, **call.kwargs)

    def reference(self, sample: Sample) -> Any:
        return self.bind(self.original, sample)()

    def obstacle(self, precision: Precision) -> str | None:
        """The builder knows the weights before it takes any memory, and refuses at once."""
        return None

    def build(self, precision: Precision, options: Mapping[str, Any]) -> Built:
        engine = build(
            self._path,
            device=self._settings.device,
            precision=None if precision is self.precision else precision.name,
            shapes=self._shapes,
            **options,
        )
        if precision is self.precision and "quantize" not in options:
            self.weight_bytes = engine.stats.weight_bytes  # The file's size omits external data.
        return Built(EngineModel(engine), engine.stats.weight_bytes)

    def measure(self, samples: Sequence[Sample], options: Mapping[str, Any]) -> Measured:
        chosen = dict(options)
        with reporting(chosen.pop("progress", True)) as report:
            native = native_options(
                report, device=self._settings.device, shapes=self._shapes, **chosen
            )
            calibrator = _core.Calibrator(native_network(self._path), native, True)
            for number, sample in enumerate(samples):
                add_sample(
                    calibrator, feeds(self.original.input_names, sample.args, sample.kwargs), number
                )
            return Measured(
                Calibration._of(calibrator.ranges("mse", PERCENTILE)),
                {kind: calibrator.layers(kind) for kind in QUANTIZATIONS},
                [LiftedLayer(*row) for row in calibrator.overflows()],
            )

    def release_memory(self) -> None:
        """An engine gives its memory back when it dies."""
