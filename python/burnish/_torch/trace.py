"""One run of torch.export, reduced to a functional graph between flat tensors."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from burnish._errors import InputError, UnsupportedError
from burnish._torch import aten
from burnish._torch.inputs import Axis, Example, resized
from burnish._torch.kernel_choices import ignoring_kernel_choices
from burnish._torch.originals import attributes_of, tensors_by_key, unlisted_tensors
from burnish._torch.report import joined
from burnish._torch.signature import Signature
from burnish._torch.sizes import Sizes, encode, symbols_in, traced_sizes
from burnish._torch.trees import Tree, flatten

_OWNER = "burnish_owner"
_ops = torch.ops.aten
# Export changes global state while it runs.
_EXPORTING = threading.RLock()


class CaptureError(UnsupportedError):
    """The module cannot be turned into one graph. `operator` is the custom one at fault, if any."""

    def __init__(self, reason: str, operator: str = "") -> None:
        super().__init__(f"torch.export cannot capture the module: {reason}")
        self.reason, self.operator = reason, operator


@dataclass(frozen=True, eq=False)
class Trace:
    """
    Attributes:
        graph: Returns the new value of each of `mutated`, then the leaves of `output`.
        inputs: The placeholders of the call's tensors.
        weights: The tensors of the other placeholders.
        keys: For those of them that the module holds, their keys in the state_dict, or else their
            attributes' paths. Tied weights have several.
        home: The device that it was traced on.
        squeezed: Symbols of axes that the module would have dropped, had they been 1.
        assigned: Attributes that forward sets, which a graph cannot.
    """

    graph: fx.GraphModule
    inputs: Sequence[str]
    weights: Mapping[str, torch.Tensor]
    keys: Mapping[str, Sequence[str]]
    mutated: Sequence[str]
    output: Tree
    sizes: Sizes
    home: torch.device
    squeezed: frozenset[str]
    assigned: Sequence[str]


@dataclass(frozen=True, eq=False)
class Subject:
    """What is traced: a `function` with a `signature`, whose weights are in `owner`.

    `path` is the owner's, if it is part of a larger module.
    """

    function: Callable[..., Any]
    owner: nn.Module
    signature: Signature
    path: str = ""

    def call(self, examples: Sequence[Example], leaves: Sequence[torch.Tensor]) -> Any:
        leaves = [x.to(e.cast) if e.cast else x for e, x in zip(examples, leaves, strict=True)]
        args, kwargs = self.signature.call_of(leaves)
        result = self.function(*args, **kwargs)
        try:
            same = list(map(id, self.signature.leaves_of(args, kwargs))) == list(map(id, leaves))
        except InputError:
            same = False
        if not same:
            raise CaptureError("it changes a list, dict or object among its arguments")
        return result


class _Flat(nn.Module):
    """Export then sees only tensors, so no container has to be registered with it."""

    def __init__(self, subject: Subject, examples: Sequence[Example]) -> None:
        super().__init__()
        self.add_module(_OWNER, subject.owner)
        self.training = False
        self.subject, self.examples = subject, tuple(examples)
        # Export undoes what forward assigns to a module, but does not look inside a function.
        found: dict[str, Any] = {}
        self.found: Callable[[], dict[str, Any]] = lambda: found

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        subject, examples = self.subject, self.examples
        _equate_named_axes(examples, tensors)
        before = _variables(subject.owner)
        buffers = [(part, dict(part._buffers)) for part in subject.owner.modules()]
        leaves: list[Any] = []
        output = flatten(subject.call(examples, tensors), leaves)
        for value in output.opaque_constants():
            raise CaptureError(f"it returns a {type(value).__name__}")
        leaves = _with_assignments_in_place(buffers, leaves)
        after = _variables(subject.owner)
        assigned = [name for name, value in before.items() if after.get(name) is not value]
        self.found().update(output=output, assigned=assigned)
        return tuple(leaves)


def _with_assignments_in_place(
    buffers: Sequence[tuple[nn.Module, Mapping[str, Any]]], leaves: list[Any]
) -> list[Any]:
    """Turns `self.buffer = new` into a write, which export keeps. Results keep their values."""

    def kind(x: Any) -> Any:
        return isinstance(x, torch.Tensor) and (str(x.shape), x.dtype, x.device)

    changes = [
        (part, name, old, new.clone())
        for part, before in buffers
        for name, old in before.items()
        if (new := part._buffers.get(name)) is not old
        and new is not None
        and kind(new) == kind(old)
    ]
    if changes:
        leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
    for part, name, old, new in changes:
        part._buffers[name] = old.copy_(new)
    return leaves


@contextlib.contextmanager
def _guarding_plain_tensors(owner: nn.Module) -> Iterator[None]:
    """Export has no stand-in for a tensor that is no buffer, so a write reaches the real one."""
    buffers = set(map(id, owner.buffers()))
    saved = {
        path: (x, x._version, x.detach().clone())
        for path, x in unlisted_tensors(owner).items()
        if id(x) not in buffers and not x.is_inference()
    }
    try:
        yield
    finally:
        written = [path for path, (x, version, _) in saved.items() if x._version != version]
        for path in written:
            saved[path][0].detach().copy_(saved[path][2])
    if written:
        raise CaptureError(f'it updates "{written[0]}" in place; make that a buffer')


def _variables(owner: nn.Module) -> dict[str, Any]:
    found = (attributes_of(owner) | dict(owner.named_buffers())).items()
    return {path: value for path, value in found if isinstance(value, int | float | torch.Tensor)}


def _derived_roots(examples: Sequence[Example]) -> set[str]:
    named = [axis.named for example in examples for axis in example.axes.values()]
    return {dim.root.__name__ for dim in named if dim is not None and hasattr(dim, "root")}


def _equate_named_axes(examples: Sequence[Example], tensors: Sequence[torch.Tensor]) -> None:
    first: dict[str, Any] = {}
    for example, tensor in zip(examples, tensors, strict=True):
        for index, axis in example.axes.items():
            if axis.named is not None:
                size = tensor.shape[index]
                other = first.setdefault(axis.named.__name__, size)
                torch._check(other == size)  # type: ignore[no-untyped-call]


def _export_dims(examples: Sequence[Example]) -> tuple[dict[int, Any], ...]:
    """Export refuses a named Dim if it must assume anything, and a hint only records that."""
    roots = _derived_roots(examples)

    def dim(named: Any) -> Any:
        related = named is not None and getattr(named, "root", named).__name__ in roots
        return named if related else Dim.AUTO

    return tuple({i: dim(axis.named) for i, axis in item.axes.items()} for item in examples)


def _stand_ins(examples: Sequence[Example], device: torch.device) -> list[torch.Tensor]:
    """Distinct dense tensors, in which no varying axis is 1 and so looks like broadcasting."""
    roots = _derived_roots(examples)
    tensors, storages = [], set()
    for example in examples:
        shape = list(example.tensor.shape)
        for index, axis in example.axes.items():
            related = axis.named and getattr(axis.named, "root", axis.named).__name__ in roots
            if shape[index] < 2 <= axis.high and not related:
                shape[index] = 2
        tensor = resized(example.tensor, tuple(shape)).to(device).detach()
        if tensor.untyped_storage().data_ptr() in storages or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(tensor.untyped_storage().data_ptr())
        tensors.append(tensor.clone() if tensor.is_inference() else tensor)
    return tensors


def _reason(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    kind = type(error).__name__
    if "DataDependent" in kind or "data-dependent" in lines[0]:
        text = "its Python code depends on the values of a tensor"
    else:
        text = f"{kind}: {' '.join(line.strip() for line in lines[:2])[:400]}"
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, code = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code
        if package not in ("torch", "burnish", "contextlib") and code.co_filename[0] != "<":
            function = code.co_qualname.rpartition("<locals>.")[2]
            place = f" (in {function}, {code.co_filename}, line {line})"
    return text + place


def _custom_operator(error: BaseException) -> str:
    """The outermost registered operator or autograd.Function that the error came from."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") in ("torch._ops", "torch.autograd.function"):
            called = frame.f_locals.get("self", frame.f_locals.get("cls"))
            if isinstance(called, type) and issubclass(called, torch.autograd.Function):
                return called.__name__
            if isinstance(called, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
                return "" if str(called).startswith(("aten.", "prims.")) else str(called)
    return ""


def trace(subject: Subject, examples: Sequence[Example], device: torch.device) -> Trace:
    """The caller keeps the module `evaluating`."""
    try:
        return _export(subject, examples, device)
    except CaptureError:
        # An axis that was widened from 1 may be one that the module needs to be 1.
        narrow = [replace(item, axes=_without_optional_ones(item)) for item in examples]
        if all(len(a.axes) == len(b.axes) for a, b in zip(narrow, examples, strict=True)):
            raise
    return _export(subject, narrow, device)


def _without_optional_ones(example: Example) -> dict[int, Axis]:
    shape = example.tensor.shape
    return {i: axis for i, axis in example.axes.items() if shape[i] > 1 or not axis.may_be_fixed}


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Fake tensors log each error that they raise, and here that becomes a line of the report."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _export(subject: Subject, examples: Sequence[Example], device: torch.device) -> Trace:
    flat = _Flat(subject, examples)
    tensors = tuple(_stand_ins(examples, device))
    dims = (_export_dims(examples),) if any(example.axes for example in examples) else None
    try:
        with (
            _EXPORTING,
            _guarding_plain_tensors(subject.owner),
            # Without this setting, export assumes that no size is 1, and does not say where.
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            ignoring_kernel_choices(),
            _without_tracebacks(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="torch|contextlib|copyreg")
            with aten.TrueLstmShapes():
                program = torch.export.export(flat, tensors, dynamic_shapes=dims, strict=False)
            squeezed = _squeezed_symbols(program.graph)
            program = aten.prepare(program)
        return _reduce(program, subject, examples, device, squeezed, **flat.found())
    except (CaptureError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CaptureError(_reason(error), _custom_operator(error)) from error


def _squeezed_symbols(graph: fx.Graph) -> frozenset[str]:
    symbols: set[str] = set()
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (_ops.squeeze, _ops.squeeze_):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
                symbols |= symbols_in(encode(shape[axis]))
    return frozenset(symbols)


def _reduce(
    program: ExportedProgram,
    subject: Subject,
    examples: Sequence[Example],
    home: torch.device,
    squeezed: frozenset[str],
    output: Tree,
    assigned: Sequence[str],
) -> Trace:
    if program.graph_signature.input_tokens:
        program = _remove_effect_tokens(program)
    graph, owner = program.graph_module, subject.owner
    placeholders = {node.name: node for node in graph.graph.find_nodes(op="placeholder")}
    aliases: dict[int, list[str]] = {}
    for key, tensor in tensors_by_key(owner).items():
        aliases.setdefault(id(tensor), []).append(key)
    held = {
        **dict(owner.named_parameters(_OWNER, remove_duplicate=False)),
        **dict(owner.named_buffers(_OWNER, remove_duplicate=False)),
    }
    inputs, weights, keys, by_target = [], {}, {}, {}
    for spec in program.graph_signature.input_specs:
        name = spec.arg.name
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(name)
            continue
        tensor = held.get(str(spec.target), program.constants.get(str(spec.target)))
        if not isinstance(tensor, torch.Tensor):
            raise CaptureError(f'"{_path(str(spec.target))}" is not a tensor')
        by_target[spec.target], weights[name] = name, tensor.detach()
        if id(tensor) in aliases:
            keys[name] = aliases[id(tensor)]
    mutated = [
        by_target.get(spec.target, str(spec.target))
        for spec in program.graph_signature.output_specs
        if spec.kind is not OutputKind.USER_OUTPUT
    ]
    traced = [placeholders[name].meta["val"] for name in inputs]
    _check_still_varying(examples, traced)
    _tidy(graph, subject.path)
    used = {name for name in weights if placeholders[name].users or name in mutated}
    for name in weights.keys() - used:
        graph.graph.erase_node(placeholders[name])
    graph.recompile()
    return Trace(
        graph,
        inputs,
        {name: tensor for name, tensor in weights.items() if name in used},
        {name: found for name, found in keys.items() if name in used},
        mutated,
        output,
        traced_sizes(examples, traced),
        home,
        squeezed,
        assigned,
    )


def _check_still_varying(examples: Sequence[Example], traced: Sequence[torch.Tensor]) -> None:
    for example, tensor in zip(examples, traced, strict=True):
        for index, axis in example.axes.items():
            size = encode(tensor.shape[index])
            if isinstance(size, int) and not (
                axis.may_be_fixed and size == example.tensor.shape[index]
            ):
                raise CaptureError(
                    f'axis {index} of "{example.name}" is to vary, but its code or another input '
                    f"fixes it at {size}, as len(x) would"
                )


def _path(traced: str) -> str:
    """From export's "burnish_owner.a.0", or Dynamo's "L['self']._modules['a']._modules['0']"."""
    path = re.sub(r"(\._modules)?\['?([^'\]]*)'?\]", r".\2", traced)
    return re.sub(rf"^({_OWNER}|[LG]\.\w+)(\.|$)", "", path)


def _is_checked_at_call(node: fx.Node) -> bool:
    if node.target is not _ops._assert_scalar.default:
        return False
    return not any(free_unbacked_symbols(arg.meta["val"]) for arg in node.all_input_nodes)


def _tidy(graph: fx.GraphModule, prefix: str) -> None:
    """Restores module paths, drops checks that `Sizes` makes, and reads sizes from the inputs."""
    axes: dict[str, tuple[fx.Node, int]] = {}
    for node in list(graph.graph.nodes):
        if stack := node.meta.get("nn_module_stack"):
            entries = [(joined(prefix, _path(path)), kind) for path, kind in stack.values()]
            node.meta["nn_module_stack"] = {path: (path, kind) for path, kind in entries}
        value = node.meta.get("val")
        if node.op == "placeholder" and isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                axes.setdefault(str(size), (node, axis))
        elif node.target is _ops.sym_size.int and str(value) in axes:
            node.args = axes[str(value)]
        elif _is_checked_at_call(node):
            graph.graph.erase_node(node)
    graph.graph.eliminate_dead_code()
