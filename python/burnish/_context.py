"""Running with explicit bindings and streams."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from burnish import _arguments as check
from burnish import _core, _frameworks
from burnish._errors import InputError
from burnish._frameworks import HOST, TORCH, Borrowed, Framework
from burnish._records import Shape

if TYPE_CHECKING:
    from burnish._engine import Engine

_ALIGNMENT = 256


def require_writable(name: str, state: Borrowed) -> None:
    if state.view._read_only:
        raise InputError(
            f'input "{name}" is updated in place, but cannot be written; pass a writable array '
            "that is aligned and in the machine's byte order"
        )


def enqueue_into_new_arrays(
    engine: Engine, context: _core.Context, framework: Framework, stream: int
) -> dict[str, Any]:
    """Starts a run, and returns a new array of `framework` for each output that is not bound."""
    outputs = {}

    def allocate(name: str, dtype: str, shape: Sequence[int]) -> int:
        outputs[name], address = framework.empty(engine._native, engine._gpu, dtype, shape)
        return address

    context.enqueue(stream, allocate)
    return outputs


class Context:
    """The bindings and activation memory of one stream of work. Use one context per thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._native = engine._native.create_context()
        self._lock = threading.Lock()
        self._bound: dict[str, Borrowed] = {}
        self._bound_outputs: dict[str, Any] = {}
        self._bound_states: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._framework: Framework = _frameworks.NUMPY
        self._on_torch_stream = False
        self._activations: Borrowed | None = None

    def bind(self, name: str, array: Any) -> None:
        """Binds an input or an output, and holds a reference to it until it is replaced."""
        borrowed = _frameworks.borrow(check.text("the name", name), array)
        is_input = name in self._engine._input_names
        if not is_input and name in self._engine._output_names and borrowed.view._read_only:
            raise InputError(f'output "{name}" cannot be written in place; bind a writable array')
        state = self._engine._states.get(name)
        if state is not None:
            require_writable(name, borrowed)
        with self._lock:
            self._native.bind(name, borrowed.view)
            self._bound[name] = borrowed
            if not is_input:
                self._bound_outputs[name] = array
            if state is not None:
                self._bound_states[state] = array
            self._choose_framework()

    def unbind(self, name: str) -> None:
        with self._lock:
            self._native.unbind(check.text("the name", name))
            self._bound.pop(name, None)
            self._bound_outputs.pop(name, None)
            if name in self._engine._states:
                self._bound_states.pop(self._engine._states[name], None)
            self._choose_framework()

    def _choose_framework(self) -> None:
        gpu = self._engine._gpu
        self._framework, on_device = _frameworks.leading(list(self._bound.values()), gpu)
        self._on_torch_stream = self._framework is TORCH and gpu != HOST
        if not on_device and gpu != HOST:
            self._framework, self._on_torch_stream = _frameworks.DLPACK, False

    def output_shape(self, name: str) -> Shape:
        """The shape that an output will have, given the bound inputs."""
        with self._lock:
            return tuple(self._native.output_shape(check.text("the name", name)))

    def enqueue(self, stream: Any = None) -> None:
        """Starts a run. On the CPU it returns when the run has ended.

        `stream` is a `torch.cuda.Stream`, a CuPy stream or a `cudaStream_t` as an integer. The
        default is torch's current stream if torch tensors are bound, and otherwise CUDA's default.
        """
        if stream is None:
            stream = TORCH.current_stream(self._engine._gpu) if self._on_torch_stream else 0
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
            stream = check.count("the stream", handle, bits=64)
        with self._lock:
            self._outputs = {}
            made = enqueue_into_new_arrays(self._engine, self._native, self._framework, stream)
            self._outputs = made | self._bound_outputs | self._bound_states

    def synchronize(self) -> None:
        """Waits for the last run."""
        with self._lock:
            self._native.synchronize()

    def output(self, name: str) -> Any:
        """An output of the last run: the bound array, or else a new one on the engine's device."""
        if name not in self._engine._output_names:
            known = ", ".join(f'"{known}"' for known in self._engine._output_names)
            raise InputError(f'the engine has no output "{name}"; its outputs are {known}')
        if name not in self._outputs:
            raise InputError(f'output "{name}" has no value yet; call enqueue first')
        if isinstance(self._outputs[name], _core.Array):
            self.synchronize()
        return self._outputs[name]

    @property
    def activation_bytes(self) -> int:
        with self._lock:
            return self._native.activation_bytes()

    @property
    def activation_bytes_needed(self) -> int:
        """What `set_activation_memory` must be given for the bound inputs, however aligned."""
        with self._lock:
            return self._native.activation_bytes_needed() + _ALIGNMENT

    def set_activation_memory(self, array: Any) -> None:
        """Makes later runs keep their activations in `array`, or with None in their own memory.

        It is a flat, writable array of uint8 on the engine's device. Nothing stays in it between
        runs, so contexts that run one after another may share it.
        """
        address, size, memory = 0, 0, None
        if array is not None:
            memory = _frameworks.borrow("the activation memory", array)
            view = memory.view
            is_flat = view.dtype == "uint8" and len(view.shape) == 1 and view._strides in ([], [1])
            if not is_flat or view._read_only or view._gpu != self._engine._gpu or not view.address:
                raise InputError(
                    "the activation memory must be a flat, dense and writable array of uint8 on "
                    f"{self._engine.device}, and not empty"
                )
            skipped = -view.address % _ALIGNMENT
            address, size = view.address + skipped, max(view.shape[0] - skipped, 0)
        with self._lock:
            self._native.set_activation_memory(address, size)
            self._activations = memory
