"""Runs a module that cannot be captured, to see how it uses its submodules."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from burnish._errors import InputError
from burnish._torch.capture import Request, request_of
from burnish._torch.checked_indices import CheckedIndices
from burnish._torch.inputs import UNBOUNDED, Axis, resized
from burnish._torch.originals import attributes_of, evaluating, tensors_by_key, twin_of
from burnish._torch.trees import Tree, flatten


@dataclass
class Calls:
    """The calls of a submodule that differ only in sizes: the first one, and the range of all."""

    tree: Tree
    tensors: list[torch.Tensor]
    low: list[tuple[int, ...]]
    high: list[tuple[int, ...]]

    def absorb(self, call: Any, tensors: list[torch.Tensor]) -> bool:
        if not self.tree.matches(call):
            return False
        if any(
            (a.dtype, a.dim()) != (b.dtype, b.dim())
            for a, b in zip(tensors, self.tensors, strict=True)
        ):
            return False
        for index, tensor in enumerate(tensors):
            self.low[index] = tuple(map(min, self.low[index], tensor.shape))
            self.high[index] = tuple(map(max, self.high[index], tensor.shape))
        return True

    def request(self, module: nn.Module, path: str) -> Request:
        ranges = {
            id(tensor): {
                i: Axis(a, b) for i, (a, b) in enumerate(zip(low, high, strict=True)) if a != b
            }
            for tensor, low, high in zip(self.tensors, self.low, self.high, strict=True)
        }
        args, kwargs = self.tree.build(iter(self.tensors))
        request = request_of(_without_hooks(module), args, kwargs)
        leaves = request.subject.signature.leaves_of(args, kwargs)
        pairs = zip(request.examples, leaves, strict=True)
        examples = [replace(example, axes=ranges[id(leaf)]) for example, leaf in pairs]
        return replace(request, subject=replace(request.subject, path=path), examples=examples)


def _without_hooks(module: nn.Module) -> nn.Module:
    """Its own hooks still run in PyTorch, around the compiled forward."""
    bare = copy.copy(module)
    bare._forward_hooks, bare._forward_pre_hooks = {}, {}
    return bare


@dataclass
class Use:
    """How a submodule was called. With an `obstacle`, an engine in its place would be wrong.

    `views` has results that share an argument's memory, each with how many writes came before.
    """

    groups: list[Calls] = field(default_factory=list)
    obstacle: str = ""
    own_writes: collections.Counter[int] = field(default_factory=collections.Counter)
    views: list[tuple[torch.Tensor, int]] = field(default_factory=list)


class _SharedWriteError(BaseException):
    """It is no Exception, so that the module's own handlers let it pass."""


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


class _Writes(CheckedIndices):  # type: ignore[no-untyped-call]
    """Lists the storages that are written, even through `.data`, and protects the `shared` ones."""

    def __init__(self, shared: set[int]) -> None:
        super().__init__()
        self.storages: list[int] = []
        self._shared = shared

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, declared in enumerate(
            func._schema.arguments if hasattr(func, "_schema") else ()
        ):
            if declared.alias_info is not None and declared.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(declared.name)
                written = [_storage(x) for x in _tensors_in(given)]
                if not self._shared.isdisjoint(written):
                    raise _SharedWriteError
                self.storages += written
        return super().__torch_dispatch__(func, types, args, kwargs)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    with contextlib.suppress(InputError):
        flatten(value, tensors)
    return tensors


def _marks(part: nn.Module) -> dict[str, tuple[Any, int]]:
    """Each attribute, with a number that changes if its contents are replaced or extended."""
    found = attributes_of(part).items()
    marks = {path: (x, len(x) if isinstance(x, dict | list | set) else 0) for path, x in found}
    return marks | {key: (x, _storage(x)) for key, x in tensors_by_key(part).items()}


def _note_changes(use: Use, part: nn.Module, marks: dict[str, tuple[Any, int]]) -> None:
    for path, (value, number) in _marks(part).items():
        if path not in marks or marks[path][0] is not value or marks[path][1] != number:
            use.obstacle = f'"{path}" in it changes during a call'
            return


def _record(
    use: Use,
    check: Callable[[], None],
    writes: _Writes,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors: list[torch.Tensor] = []
    with contextlib.suppress(InputError):  # Arguments with a cycle leave it in PyTorch.
        tree = flatten((args, kwargs), tensors)
        if not any(group.absorb((args, kwargs), tensors) for group in use.groups):
            shapes = [tuple(tensor.shape) for tensor in tensors]
            copies = [tensor.clone() for tensor in tensors]
            use.groups.append(Calls(tree, copies, shapes, list(shapes)))
    check()
    start = len(writes.storages)
    result = forward(*args, **kwargs)
    use.own_writes.update(writes.storages[start:])
    check()
    given = set(map(_storage, tensors))
    use.views += [(x, len(writes.storages)) for x in _tensors_in(result) if _storage(x) in given]
    return result


def _example_calls(request: Request, device: torch.device) -> Iterator[list[torch.Tensor]]:
    """At the tuned shapes, then at the two ends of their ranges."""
    ends: list[Callable[[Axis, int], int]] = [lambda axis, size: size]
    if any(example.axes for example in request.examples):
        ends.append(lambda axis, size: max(axis.low, 1))
        ends.append(lambda axis, size: 2 * size if axis.high == UNBOUNDED else axis.high)
    for end in ends:
        tensors = []
        for example in request.examples:
            sizes = list(example.tensor.shape)
            for index, axis in example.axes.items():
                sizes[index] = end(axis, sizes[index])
            tensors.append(
                resized(example.tensor, tuple(sizes)).to(device, example.cast, copy=True)
            )
        yield tensors


def entry_of(request: Request, twin: nn.Module) -> Callable[..., Any]:
    function = request.subject.function
    return twin if function is request.subject.owner else getattr(twin, function.__name__)


def _watch(scratch: nn.Module, uses: dict[str, Use], writes: _Writes) -> None:
    for part in scratch.modules():
        if isinstance(part, nn.RNNBase):
            part._update_flat_weights()  # Its first call would, which is no change of state.
    for path, use in uses.items():
        part, marks = scratch.get_submodule(path), dict[str, tuple[Any, int]]()
        check = functools.partial(_note_changes, use, part, marks)
        part.forward = functools.partial(_record, use, check, writes, part.forward)
        marks |= _marks(part)


def _observe(
    request: Request,
    scratch: nn.Module,
    paths: Sequence[str],
    writes: _Writes,
    device: torch.device,
) -> dict[str, Use]:
    uses = {path: Use() for path in paths}
    gpus = [device] if device.type == "cuda" else []
    for tensors in _example_calls(request, device):
        args, kwargs = request.subject.signature.call_of(tensors)
        try:
            with evaluating(scratch), torch.random.fork_rng(gpus):
                _watch(scratch, uses, writes)
                with writes:
                    entry_of(request, scratch)(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise InputError(
                f"the module itself fails on inputs of the shapes {shapes} "
                f"({type(error).__name__}: {error}); give examples that it can run"
            ) from error
    all_writes = collections.Counter(writes.storages)
    for path, use in uses.items():
        if any(_storage(view) in writes.storages[start:] for view, start in use.views):
            use.obstacle = "it returns a view of an argument, which is then written to"
        # An engine can follow only the writes of its own graph, and only those to buffers.
        for key, tensor in tensors_by_key(scratch.get_submodule(path)).items():
            followed = 0 if isinstance(tensor, nn.Parameter) else use.own_writes[_storage(tensor)]
            if all_writes[_storage(tensor)] > followed:
                use.obstacle = f'"{key}" in it changes during a call'
    return uses


def observe(
    request: Request, twin: nn.Module, paths: Sequence[str], device: torch.device
) -> dict[str, Use]:
    """Runs the examples on a throwaway copy. A twin that writes to parameters gets its own."""

    def attempt(copies: bool) -> dict[str, Use]:
        def own(x: torch.Tensor) -> torch.Tensor:
            if not isinstance(x, nn.Parameter):
                return x.clone()
            return nn.Parameter(x.clone() if copies else x, requires_grad=False)

        shared = set(map(_storage, twin.parameters()))
        return _observe(request, twin_of(twin, own), paths, _Writes(shared), device)

    with contextlib.suppress(_SharedWriteError):
        return attempt(copies=False)
    for parameter in twin.parameters():
        parameter.data = parameter.data.clone()
    return attempt(copies=True)
