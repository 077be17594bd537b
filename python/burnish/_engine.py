"""A tuned model on one device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from burnish import _arguments as check
from burnish import _core, _frameworks
from burnish._calibration import Calibration
from burnish._context import Context, enqueue_into_new_arrays, require_writable
from burnish._frameworks import HOST, TORCH, Borrowed, Framework
from burnish._network import Model, native_network
from burnish._progress import Progress, reporting
from burnish._records import (
    BenchmarkResult,
    BuildStats,
    Distribution,
    LayerInfo,
    LiftedLayer,
    PluginInfo,
    ShapeRange,
    TensorInfo,
)
from burnish._torch_call import has_all_types, torch_call


def _tensor_infos(rows: list[tuple[str, str, list[int], list[str], str]]) -> list[TensorInfo]:
    return [
        TensorInfo(name, dtype, tuple(shape), tuple(axes), overwrites or None)
        for name, dtype, shape, axes, overwrites in rows
    ]


def _borrow_all(inputs: object) -> dict[str, Borrowed]:
    named = check.by_name("inputs", inputs)
    return {name: _frameworks.borrow(name, value) for name, value in named.items()}


def _views(arrays: dict[str, Borrowed]) -> dict[str, _core.Array]:
    return {name: array.view for name, array in arrays.items()}


class Engine:
    """A tuned model on one device, from `build` or `load`. It is thread-safe."""

    def __init__(self, native: _core.Engine) -> None:
        self._native = native
        self._gpu = int(native.device().partition(":")[2] or HOST)
        self._input_names = dict.fromkeys(info.name for info in self.inputs).keys()
        self._output_names = tuple(info.name for info in self.outputs)
        # By input name: the output that overwrites it.
        self._states = {info.overwrites: info.name for info in self.outputs if info.overwrites}
        self._idle: list[_core.Context] = []
        self._captured: dict[object, _core.Context] = {}

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{info.name}: {info.dtype}[{', '.join(info.axes)}]" for info in side)
            for side in (self.inputs, self.outputs)
        )
        return f"<burnish.Engine on {self.device} ({inputs}) -> ({outputs})>"

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._native.device()

    @property
    def inputs(self) -> list[TensorInfo]:
        return _tensor_infos(self._native.inputs())

    @property
    def outputs(self) -> list[TensorInfo]:
        return _tensor_infos(self._native.outputs())

    @property
    def profiles(self) -> list[dict[str, ShapeRange]]:
        """Every input's range in each profile. A size with no limit has 2**63 - 1 as its max."""
        return [
            {name: ShapeRange(*map(tuple, shapes)) for name, shapes in profile.items()}
            for profile in self._native.profiles()
        ]

    @property
    def plugins(self) -> list[PluginInfo]:
        """What `load_plugin` must have added before this engine's file can be loaded."""
        rows = _core.required_plugins(self._native)
        return [PluginInfo(name, version, tuple(operators)) for name, version, operators in rows]

    @property
    def stats(self) -> BuildStats:
        return BuildStats(*self._native.stats())

    @property
    def precision(self) -> str | None:
        """As `build` was given it, like the next three."""
        return None if (name := self._native.precision()) == "model" else name

    @property
    def quantization(self) -> str | None:
        return None if (name := self._native.quantization()) == "none" else name

    @property
    def calibration(self) -> Calibration:
        return Calibration._of(self._native.calibration())

    @property
    def lifted_layers(self) -> list[LiftedLayer]:
        return [LiftedLayer(*row) for row in self._native.lifted_layers()]

    def layers(self, profile: int = 0) -> list[LayerInfo]:
        """The steps of a run under one profile, in order."""
        rows = self._native.layers(check.count("profile", profile))
        return [
            LayerInfo(kind, tactic, dtype, tuple(sources), microseconds, name)
            for kind, tactic, dtype, sources, microseconds, name in rows
        ]

    def save(self, path: check.Path) -> None:
        """Replaces `path` atomically: it holds the whole engine or is left as it was."""
        self._native.save(check.path("the engine file", path))

    def refit(
        self,
        model: Model,
        *,
        weights: str = "auto",
        memory_budget: int = 0,
        progress: Progress = True,
    ) -> Engine:
        """Returns an engine for the same model with other weights, and leaves this one as it is.

        It has the options that this one was built with, and takes over its tactics and kernels, so
        nothing is timed. The arguments are those of `build`.
        """
        with reporting(progress) as report:
            native = self._native.refit(
                native_network(model),
                check.text("weights", weights),
                check.count("memory_budget", memory_budget, bits=63),
                report,
            )
        return Engine(native)

    def create_context(self) -> Context:
        return Context(self)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs once, and returns new arrays of the inputs' kind, by output name.

        CUDA torch tensors run on torch's current stream, and the call does not wait for the GPU.
        With any other inputs the outputs are complete on return. An in-place output is the
        very array that was passed as its input.
        """
        if type(inputs) is dict and (direct := self._run_torch(inputs)) is not None:
            return direct
        arrays = _borrow_all(inputs)
        framework, on_device = _frameworks.leading(list(arrays.values()), self._gpu)
        outputs = {}
        for name, output in self._states.items():
            if name in arrays:
                require_writable(name, arrays[name])
                outputs[output] = inputs[name]
        if on_device and arrays.keys() == self._input_names:
            outputs |= self._run_in_place(arrays, framework)
        else:
            # The library copies host inputs, and explains wrong names and devices.
            on_host = self._native.run(_views(arrays))
            outputs |= {name: framework.adopt(array) for name, array in on_host.items()}
        return {name: outputs[name] for name in self._output_names}

    @functools.cached_property
    def _torch_call(self) -> _core.TorchCall | None:
        return torch_call(self, list(self._input_names)) if has_all_types(self) else None

    def _run_torch(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """None if it has run nothing, because these are not plain tensors on the device."""
        if not inputs or inputs.keys() != self._input_names:
            return None
        tensors = [inputs[name] for name in self._input_names]
        if not TORCH.has_on_device(tensors[0], self._gpu) or self._torch_call is None:
            return None
        made = self._torch_call.attempt(tensors)
        if made is None:
            return None
        outputs = dict(zip(self._output_names, made, strict=True))
        for name, output in self._states.items():
            outputs[output] = inputs[name]
        return outputs

    def _take_context(self) -> _core.Context:
        try:
            return self._idle.pop()
        except IndexError:
            return self._native.create_context()

    def _context_for_capture(self, arrays: dict[str, Borrowed]) -> _core.Context:
        """A caller's CUDA graph points into the context's memory, which a new shape would move."""
        shapes = frozenset((name, array.view.shape) for name, array in arrays.items())
        if shapes not in self._captured:
            self._captured[shapes] = self._take_context()
        return self._captured[shapes]

    def _run_in_place(self, arrays: dict[str, Borrowed], framework: Framework) -> dict[str, Any]:
        on_torch_stream = framework is TORCH and self._gpu != HOST
        stream = TORCH.current_stream(self._gpu) if on_torch_stream else 0
        capturing = on_torch_stream and TORCH.is_capturing()
        context = self._context_for_capture(arrays) if capturing else self._take_context()
        try:
            # Only torch's allocator keeps a freed input intact until the stream has read it.
            must_wait = not on_torch_stream
            for name, array in arrays.items():
                context.bind(name, array.view)
                must_wait |= array.framework is not TORCH or array.view._gpu == HOST
            outputs = enqueue_into_new_arrays(self, context, framework, stream)
            if must_wait and not capturing:
                context.synchronize()
            return outputs
        finally:
            if not capturing:
                self._idle.append(context)

    def benchmark(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        warmup_seconds: float = 0.2,
        seconds: float = 3,
        iterations: int = 10,
        transfers: bool = True,
        streams: int = 1,
    ) -> BenchmarkResult:
        """Measures for at least `seconds` and at least `iterations` runs.

        `inputs` are host arrays. One that is left out gets random values, in its entry of `shapes`
        or else the first profile's `opt`. Without `transfers` the data stays on the GPU. Each
        of the `streams` has a context of its own, and makes at least `iterations` runs.
        """
        arrays = _borrow_all(inputs)
        runs, throughput, used, phases, warnings = self._native.benchmark(
            _views(arrays),
            {
                name: check.shape(f'shapes["{name}"]', shape)
                for name, shape in check.by_name("shapes", shapes).items()
            },
            warmup_seconds,
            seconds,
            check.count("iterations", iterations),
            bool(transfers),
            check.count("streams", streams),
        )
        latency, enqueue, upload, compute, download = (Distribution(*phase) for phase in phases)
        return BenchmarkResult(
            runs,
            throughput,
            {name: tuple(shape) for name, shape in used.items()},
            latency,
            enqueue,
            upload,
            compute,
            download,
            tuple(warnings),
        )
