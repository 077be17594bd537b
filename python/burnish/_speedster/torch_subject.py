"""A PyTorch module under optimization: where its weights lie, and what room that leaves."""

from __future__ import annotations

import gc
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from burnish._errors import InputError, UnsupportedError
from burnish._progress import reporting
from burnish._speedster import precisions
from burnish._speedster.guard import Measured
from burnish._speedster.placement import free_bytes, sample_on, twin_on
from burnish._speedster.precisions import Precision
from burnish._speedster.report import size_text
from burnish._speedster.samples import Sample
from burnish._speedster.search import Built, Model
from burnish._speedster.settings import Settings
from burnish._torch.options import CompileOptions
from burnish._torch.originals import tensors_of
from burnish._torch.recorder import Recorder
from burnish._torch.report import describe

Builder = Callable[[CompileOptions], Any]
Capturer = Callable[[nn.Module, Sample], Builder]

HOST = torch.device("cpu")

# Kernels, library handles and the activations of a small batch.
_RESERVE_BYTES = 256 << 20


def _precision_of(weights: list[Tensor], example: Sample) -> Precision:
    sizes: Counter[Precision] = Counter()
    for tensor in [w for w in weights if w.is_floating_point()] or example.inputs.values():
        if precision := precisions.BY_DTYPE.get(str(tensor.dtype).removeprefix("torch.")):
            sizes[precision] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=precisions.FP32)


class TorchSubject:
    """The `original` is a twin of the user's module: on the device if it fits, else on the host."""

    original: nn.Module

    def __init__(
        self,
        name: str,
        module: nn.Module,
        example: Sample,
        capture: Capturer,
        settings: Settings,
        avoided: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.notes: list[str] = []
        self._module, self._example, self._capture = module, example, capture
        self._settings, self._avoided = settings, avoided or {}
        self._device = torch.device(settings.device)
        self._weights = list(tensors_of(module))
        self.precision = _precision_of(self._weights, example)
        self.weight_bytes: int | None = sum(weight.nbytes for weight in self._weights)
        self._builder: Builder | str | None = None
        self._room = min(free_bytes(self._device), settings.build.get("memory_budget") or math.inf)
        self._reserve = _RESERVE_BYTES if self._device.type == "cuda" else 0
        self._to_upload = sum(w.nbytes for w in self._weights if w.device != self._device)
        self.original_fits = self._upload()
        self.backend = "PyTorch" if self.original_fits else "PyTorch on cpu"
        if not self.original_fits:
            self._settle_on(HOST)
            self.notes.append(
                f"The original's {size_text(self._to_upload)} do not fit on {self._device}, so "
                "it was measured on the CPU."
            )

    def _settle_on(self, place: torch.device) -> None:
        self.original = twin_on(self._module, place)
        self._place, self._builder = place, None
        self._uploaded = self._to_upload if place == self._device else 0

    def _upload(self) -> bool:
        if self._to_upload and self._to_upload + self._reserve > self._room:
            return False
        try:
            self._settle_on(self._device)
        except torch.OutOfMemoryError:
            return False
        return True

    def _new_bytes(self, precision: Precision, borrowing: bool) -> int:
        """What an engine must add to the device for its weights."""
        if borrowing and precision.width == self.precision.width:
            return 0
        return sum(
            weight.numel() * min(weight.itemsize, precision.width)
            if weight.is_floating_point()
            else weight.nbytes
            for weight in self._weights
        )

    def _fits_beside_original(self, precision: Precision) -> bool:
        borrowing = self._place == self._device and self._settings.build.get("weights") != "copy"
        need = self._new_bytes(precision, borrowing)
        return not need or self._uploaded + need + self._reserve <= self._room

    def obstacle(self, precision: Precision) -> str | None:
        if reason := self._avoided.get(precision.name):
            return reason
        need = self._new_bytes(precision, borrowing=False)
        if self._fits_beside_original(precision):
            return None
        if self._uploaded and need + self._reserve <= self._room:
            return None
        reserve = f" and {size_text(self._reserve)} to run" if self._reserve else ""
        limit = (
            "is free"
            if self._room != self._settings.build.get("memory_budget")
            else "is the budget"
        )
        return (
            f"it needs {size_text(need)} for its weights{reserve}, and {size_text(self._room)} "
            f"{limit} on {self._device}"
        )

    def bind(self, model: Model, sample: Sample) -> Callable[[], Any]:
        device = self._place if model is self.original else self._device
        call = sample_on(sample, device)

        def wait() -> None:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        def run() -> Any:
            with torch.no_grad():
                result = model(*call.args, **call.kwargs)
            wait()
            return result

        wait()
        return run

    def reference(self, sample: Sample) -> Any:
        """PyTorch's convolutions use TF32 by default, and that error is not a candidate's."""
        call, cudnn = self.bind(self.original, sample), torch.backends.cudnn
        try:
            allowed = cudnn.allow_tf32
        except RuntimeError:  # The user has chosen a precision for each kind of layer.
            return call()
        cudnn.allow_tf32 = False
        try:
            return call()
        finally:
            cudnn.allow_tf32 = allowed

    def _captured(self) -> Builder:
        if self._builder is None:
            try:
                self._builder = self._capture(self.original, sample_on(self._example, self._place))
            except InputError as error:
                self._builder = str(error)  # Every later candidate fails for the same reason.
        if isinstance(self._builder, str):
            raise UnsupportedError(self._builder)
        return self._builder

    def build(self, precision: Precision, options: Mapping[str, Any]) -> Built:
        if self._uploaded and not self._fits_beside_original(precision):
            self._settle_on(HOST)
            gc.collect()
            self.notes.append(
                f"The original left {self._device} to make room for {precision.name}, and was run "
                "on the CPU for the metric from then on."
            )
        self.release_memory()
        chosen = dict(options)
        if chosen.get("memory_budget"):
            chosen["memory_budget"] = max(chosen["memory_budget"] - self._uploaded, 1)
        with reporting(chosen.pop("progress", True)) as report:
            report("capturing", 0, 1)
            name = None if precision is self.precision else precision.name
            compiled = self._captured()(
                CompileOptions(device=str(self._device), precision=name, progress=report, **chosen)
            )
        self.notes += [note for note in compiled.report.notes if note not in self.notes]
        return _described(compiled)

    def measure(self, samples: Sequence[Sample], options: Mapping[str, Any]) -> Measured:
        recorder = Recorder(watches_overflow=True)
        recording = self.build(self.precision, {**options, "calibration": recorder}).model
        for sample in samples:
            self.bind(recording, sample)()
        recorded = recorder.finish()
        return Measured(recorded, recorded.layers, recorded.overflows)

    def release_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def unoptimized(self) -> nn.Module:
        """The user's own module, unless what was measured is on another device or in eval mode."""
        place = self._device if self.original_fits else HOST
        training = any(part.training for part in self._module.modules())
        if not training and all(weight.device == place for weight in self._weights):
            return self._module
        return self.original if self._place == place else twin_on(self._module, place)


def _described(compiled: Any) -> Built:
    left = describe(compiled.report.left)
    if not compiled.engines:
        raise UnsupportedError(f"nothing in the model could be converted\n{left}")
    return Built(
        compiled,
        sum(engine.stats.weight_bytes for engine in compiled.engines),
        f"PyTorch still runs\n{left}" if left else "",
    )
