"""Compiles the graphs of `torch.compile`. Each is built at its first call, from real tensors."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from burnish import logging as verbosity
from burnish._calibration import known_ranges
from burnish._errors import InputError
from burnish._progress import reporting
from burnish._torch.assemble import announce, assemble
from burnish._torch.capture import Capture, CaptureError, capture_request, request_of
from burnish._torch.inputs import UNBOUNDED, Axis
from burnish._torch.keywords import resolve_options
from burnish._torch.module import CompiledModule
from burnish._torch.replay import replay

_MOST_VARIANTS = 8
_MODES = {"default": 3, "reduce-overhead": 3, "max-autotune": 5, "max-autotune-no-cudagraphs": 5}
_log = logging.getLogger("burnish")


@dataclass(frozen=True)
class _Roles:
    """What each argument of a graph is, by its index.

    Attributes:
        sizes: Integers that are an axis of one of `tensors`.
        integers: The others. Each is passed as the length of an empty tensor, so that it can vary.
        floats: Python floats, which Dynamo wraps in tensors. They are built in.
    """

    weights: tuple[int, ...]
    tensors: tuple[int, ...]
    sizes: Mapping[int, tuple[int, int]]
    integers: tuple[int, ...]
    floats: tuple[int, ...]
    axes: Mapping[int, Mapping[int, Axis]]

    def with_inputs(self, indices: set[int]) -> _Roles:
        weights = tuple(index for index in self.weights if index not in indices)
        return replace(self, weights=weights, tensors=(*self.tensors, *sorted(indices)))


def _varying_axes(sizes: Sequence[Any]) -> dict[int, Axis]:
    axes = {}
    for index, size in enumerate(sizes):
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
            span = size.node.shape_env.bound_sympy(size.node.expr)
            high = int(span.upper) if span.upper < UNBOUNDED - 1 else UNBOUNDED
            axes[index] = Axis(int(max(span.lower, 0)), high, may_be_fixed=True)
    return axes


def _roles_of(graph: fx.GraphModule, examples: Sequence[Any]) -> _Roles:
    nodes = graph.graph.find_nodes(op="placeholder")
    weights, tensors, floats, numbers = [], [], [], {}
    axes: dict[int, dict[int, Axis]] = {}
    sources: dict[str, tuple[int, int]] = {}
    for index, (node, example) in enumerate(zip(nodes, examples, strict=True)):
        traced = node.meta.get("example_value", example)
        if not isinstance(example, torch.Tensor):
            numbers[index] = str(traced)
            axes[index] = _varying_axes([traced])
            continue
        axes[index] = _varying_axes(traced.shape)
        is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
        if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
            floats.append(index)
        elif (isinstance(example, nn.Parameter) or is_static) and not axes[index]:
            weights.append(index)
        else:
            tensors.append(index)
            for axis, size in enumerate(traced.shape):
                sources.setdefault(str(size), (index, axis))
    sizes = {index: sources[text] for index, text in numbers.items() if text in sources}
    integers = tuple(index for index in numbers if index not in sizes)
    return _Roles(tuple(weights), tuple(tensors), sizes, integers, tuple(floats), axes)


class _Number(float):
    """Stands for a wrapped float, which the graph reads with `item`."""

    def item(self) -> float:
        return float(self)


class _Bound(nn.Module):
    """A graph with its weights and floats in place. It takes `tensors`, then `integers`."""

    def __init__(self, graph: fx.GraphModule, roles: _Roles, args: Sequence[Any]) -> None:
        super().__init__()
        self.training = False
        for name, weight in _state_of(roles, args).items():
            self.register_buffer(name, weight)
        floats = {index: _Number(args[index]) for index in roles.floats}
        self.parts: Callable[[], tuple[fx.GraphModule, _Roles, Any]] = lambda: (
            graph,
            roles,
            floats,
        )

    def forward(self, *inputs: torch.Tensor) -> Any:
        graph, roles, floats = self.parts()
        values: dict[int, Any] = dict(zip((*roles.tensors, *roles.integers), inputs, strict=True))
        values |= {index: values[index].shape[0] for index in roles.integers}
        values |= {
            index: values[source].shape[axis] for index, (source, axis) in roles.sizes.items()
        }
        values |= {index: getattr(self, f"argument{index}") for index in roles.weights} | floats
        return replay(graph, [values[index] for index in range(len(values))])


def _state_of(roles: _Roles, args: Sequence[Any]) -> dict[str, torch.Tensor]:
    return {f"argument{index}": args[index].detach() for index in roles.weights}


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]


@dataclass(eq=False)
class _Instance:
    """What is built for one set of weights. Dynamo gives all modules of a class one graph."""

    references: list[Any]
    stamps: list[tuple[int, int]]
    variants: dict[tuple[float, ...], list[CompiledModule]] = field(default_factory=dict)
    changed_last_time: set[int] = field(default_factory=set)


class CompiledGraph:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._debug = bool(keywords.get("debug"))
        self._options = resolve_options({k: v for k, v in keywords.items() if k != "debug"})
        if self._options.shapes is not None:
            raise InputError("torch.compile decides the shapes; use dynamic= or mark_dynamic")
        if known_ranges(self._options.calibration) is None:
            raise InputError("torch.compile cannot run calibration samples; use burnish.compile")
        self._graph = graph
        self._roles = _roles_of(graph, examples)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._lock = threading.RLock()
        self._builds = True
        switches = [n for n in graph.graph.nodes if n.target is torch._C._set_grad_enabled]
        self._final_grad_mode = bool(switches[-1].args[0]) if switches else None

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            runner = self._runner(args)
        if runner is None:
            return self._graph(*args)
        results = runner()
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        return results

    def _runner(self, args: Sequence[Any]) -> Any:
        roles = self._roles
        if not all(isinstance(args[index], int) and args[index] >= 0 for index in roles.integers):
            return None
        instance = self._instance(args)
        if self._roles is not roles:
            return self._runner(args)
        inputs = [args[index] for index in roles.tensors]
        device = inputs[0].device if inputs else None
        inputs += [torch.empty(args[index], 0, device=device) for index in roles.integers]
        floats = tuple([float(args[index]) for index in roles.floats])
        for compiled in instance.variants.get(floats, ()):
            if runner := compiled._prepared(inputs, {}):
                return runner
        if not self._builds:
            return None
        if sum(map(len, instance.variants.values())) >= _MOST_VARIANTS:
            self._give_up(f"it has been built {_MOST_VARIANTS} times for other numbers or sizes")
            return None
        with verbosity.debug() if self._debug else contextlib.nullcontext():
            new = self._borrowed(instance, floats, args, inputs) or self._compile(args, inputs)
        if self._roles is not roles:
            return self._runner(args)
        if new is None:
            return None
        instance.variants.setdefault(floats, []).append(new)
        return new._prepared(inputs, {})

    def _give_up(self, reason: str) -> None:
        _log.warning("a graph of torch.compile runs in PyTorch: %s", reason)
        self._builds = False

    def _make_inputs(self, indices: set[int]) -> None:
        """Tensors that keep changing are state, not weights."""
        self._roles = self._roles.with_inputs(indices)
        self._instances.clear()

    def _instance(self, args: Sequence[Any]) -> _Instance:
        """Refits the engines if a weight has changed since the last call."""
        roles, instances = self._roles, self._instances
        weights = [args[index] for index in roles.weights]
        key, stamps = tuple(map(id, weights)), _stamps(weights)
        if key not in instances:
            references = [weakref.ref(w, lambda _: instances.pop(key, None)) for w in weights]
            instances[key] = _Instance(references, stamps)
        instance = instances[key]
        changed = set()
        if stamps != instance.stamps:
            changed = {
                i for i, a, b in zip(roles.weights, stamps, instance.stamps, strict=True) if a != b
            }
            state = {
                i
                for i in changed & instance.changed_last_time
                if not isinstance(args[i], nn.Parameter)
            }
            if state:
                self._make_inputs(state)
                return instance
            for variants in instance.variants.values():
                for compiled in variants:
                    compiled.refit(_state_of(roles, args))
        instance.stamps, instance.changed_last_time = stamps, changed
        return instance

    def _borrowed(
        self, instance: _Instance, floats: tuple[float, ...], args: Sequence[Any], inputs: list[Any]
    ) -> CompiledModule | None:
        """Another module of the class has the tuning already."""
        for other in list(self._instances.values()):
            for compiled in other.variants.get(floats, ()) if other is not instance else ():
                if compiled.accepts(*inputs):
                    build = compiled._refitted(_state_of(self._roles, args))
                    return CompiledModule(build, compiled.device, compiled.report)
        return None

    def _capture(self, args: Sequence[Any], inputs: list[torch.Tensor]) -> Capture:
        roles = self._roles
        request = request_of(_Bound(self._graph, roles, args), inputs, {})
        examples = []
        for example, index in zip(request.examples, (*roles.tensors, *roles.integers), strict=True):
            examples.append(replace(example, axes=roles.axes[index]))
        return capture_request(replace(request, examples=examples))

    def _compile(self, args: Sequence[Any], inputs: list[torch.Tensor]) -> CompiledModule | None:
        options = self._options
        with reporting(options.progress) as progress:
            progress("capturing", 0, 1)
            try:
                capture = self._capture(args, inputs)
            except (CaptureError, InputError) as error:
                if options.require_full_compilation:
                    raise
                self._give_up(str(error))
                return None
            keys = [t.keys[name][0] for t in capture.traces for name in t.mutated if name in t.keys]
            if keys:
                self._make_inputs({int(key.removeprefix("argument")) for key in keys})
                return None
            compiled = assemble(capture, replace(options, progress=progress), is_part=True)
        compiled._report_to(options.progress)
        announce(compiled.report)
        if options.dryrun:
            self._builds = False
            return None
        return compiled


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], mode: str, options: Mapping[str, Any]
) -> CompiledGraph:
    if mode not in _MODES:
        raise InputError(f'the mode is "{mode}"; give one of {", ".join(_MODES)}')
    return CompiledGraph(graph, examples, {"optimization_level": _MODES[mode], **options})
