"""The first half of a compilation: from a module and examples to graphs. It builds nothing."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from burnish._errors import InputError
from burnish._torch import inputs
from burnish._torch.inputs import Example
from burnish._torch.originals import owner_of, tensors_of, weight_type
from burnish._torch.replay import ReplayedProgram
from burnish._torch.signature import Signature, declared_signature
from burnish._torch.size_one import traces_of
from burnish._torch.sizes import Sizes, holds
from burnish._torch.trace import CaptureError, Subject, Trace
from burnish._torch.weights import Architecture

__all__ = ["Capture", "CaptureError", "Request", "capture", "capture_request", "request_of"]

_MODE_DEPENDENT = ("Dropout", "BatchNorm", "DropPath", "StochasticDepth", "RReLU")


@dataclass(frozen=True, eq=False)
class Request:
    """A checked example call. It is traced on `home`, and compiled by default for `device`."""

    subject: Subject
    examples: Sequence[Example]
    home: torch.device
    device: str


@dataclass(frozen=True, eq=False)
class Capture:
    """Refers to the module's weights, and can be built many times. The first trace is general."""

    signature: Signature
    dtypes: Sequence[torch.dtype]
    traces: Sequence[Trace]
    architecture: Architecture
    device: str
    notes: tuple[str, ...]
    seconds: float


def request_of(
    module: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any = None,
    shapes: Any = None,
) -> Request:
    function: Any = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    if isinstance(function, ExportedProgram):
        function = ReplayedProgram(function)
        args, kwargs = (args, kwargs) if args or kwargs else function.example_call()
    owner = function.module if isinstance(function, ReplayedProgram) else owner_of(function)
    for tensor in tensors_of(owner):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError("the module has weights without values; load them, or run it once")
    signature, leaves = Signature.of(function, args, kwargs or {}, inputs.is_example)
    dtype = weight_type(owner)
    examples = [
        inputs.example_of(name, leaf, dtype)
        for name, leaf in zip(signature.leaf_names, leaves, strict=True)
    ]
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(function, tuple(args), kwargs)
    if dynamic_shapes is not None:
        declared = declared_signature(function)
        examples = inputs.with_dynamic_shapes(examples, dynamic_shapes, signature, declared)
    elif shapes is not None:
        examples = inputs.with_shapes(examples, shapes)
    elif isinstance(function, ReplayedProgram) and not any(item.axes for item in examples):
        ranges = function.axes(*signature.call_of(item.tensor for item in examples))
        examples = [replace(item, axes=ranges.get(id(item.tensor), {})) for item in examples]
    real = [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
    weights = [tensor.device for tensor in tensors_of(owner)]
    gpus = [device for device in weights + real if device.type != "cpu"]
    device = str(gpus[0]) if gpus else "cpu" if real else "auto"
    on_host = bool(weights) and all(place.type == "cpu" for place in weights)
    home = gpus[0] if gpus and not on_host else torch.device("cpu")
    return Request(Subject(function, owner, signature), examples, home, device)


def mode_notes(owner: torch.nn.Module) -> list[str]:
    """Only layers that are known to act on the mode, since a new module is always in training."""
    for path, module in owner.named_modules():
        kind = type(module).__name__
        drops = isinstance(rate := vars(module).get("dropout"), float) and rate > 0
        code = getattr(getattr(type(module), "forward", None), "__code__", None)
        own = not type(module).__module__.startswith("torch.")
        asks = own and code is not None and "training" in code.co_names
        if module.training and (drops or asks or any(name in kind for name in _MODE_DEPENDENT)):
            return [
                f'the module is in training mode ({kind} at "{path}"), and was compiled as if '
                "after eval(); its own mode is unchanged"
            ]
    return []


def _range_notes(sizes: Sizes) -> list[str]:
    """Says now, and not at some later call, that the ends of a declared range will be refused."""
    profile = sizes.profiles[0]
    tuned = {symbol: max(span.opt, min(2, span.max)) for symbol, span in profile.items()}
    ends = [
        tuned | {symbol: size}
        for symbol, span in profile.items()
        for size in (span.min, span.max)
        if 1 < size < inputs.UNBOUNDED
    ]
    return [
        sizes.spelled(f"the module's code was traced for {guard.text}; other sizes are refused")
        for guard in sizes.guards
        if holds(guard.condition, tuned) and not all(holds(guard.condition, end) for end in ends)
    ]


def capture_request(request: Request) -> Capture:
    start = time.perf_counter()
    subject = request.subject
    traces = traces_of(subject, request.examples, request.home)
    notes = mode_notes(subject.owner) + _range_notes(traces[0].sizes)
    if assigned := traces[0].assigned:
        notes.append(
            f"forward assigns to {', '.join(assigned[:3])}, which the compiled module does not: "
            "every call starts from the present values; keep state in a buffer, updated in place"
        )
    read = {key for trace in traces for keys in trace.keys.values() for key in keys}
    return Capture(
        subject.signature,
        [example.tensor.dtype for example in request.examples],
        traces,
        Architecture.of(subject.owner, read, assigned),
        request.device,
        tuple(notes),
        time.perf_counter() - start,
    )


def capture(
    module: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    shapes: Any = None,
) -> Capture:
    """Traces in evaluation mode, and leaves the module as it was.

    `dynamic_shapes` says which axes vary, as for torch.export. Without it `shapes` does, as for
    `burnish.build`. Any tensor of the example may be an `Input`.
    """
    return capture_request(request_of(module, args, kwargs, dynamic_shapes, shapes))
