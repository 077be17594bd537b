"""For a module that is no single graph: its own Python code runs, and calls compiled parts."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish._engine import Engine
from burnish._errors import InputError, UnsupportedError
from burnish._progress import Progress
from burnish._torch.assemble import assemble, require_nothing_left
from burnish._torch.capture import CaptureError, Request, capture_request, mode_notes
from burnish._torch.engines import check_layer_precisions, with_less_memory
from burnish._torch.module import Build, CompiledModule
from burnish._torch.observation import Use, entry_of, observe
from burnish._torch.options import CompileOptions
from burnish._torch.originals import tensors_by_key, twin_of
from burnish._torch.partition import names_module
from burnish._torch.report import Leftover, Report, joined
from burnish._torch.trees import flatten
from burnish._torch.weights import Architecture

_MOST_VARIANTS = 4


def _worth_compiling(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Its children, seen through lists and dicts. A lone activation is as fast in PyTorch."""
    for name, child in module.named_children():
        if type(child).forward is nn.Module.forward:
            yield from _worth_compiling(child, joined(path, name))
        elif child._modules or child._parameters or child._buffers:
            yield joined(path, name), child


def _dispatch(
    variants: Sequence[CompiledModule], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Control flow may give a submodule arguments that the examples never did."""
    for compiled in variants:
        if runner := compiled._prepared(args, kwargs):
            return runner()
    return original(*args, **kwargs)


class _Compiler:
    def __init__(self, request: Request, twin: nn.Module, options: CompileOptions) -> None:
        self._request, self._twin, self._options = request, twin, options
        self.parts: dict[str, list[CompiledModule]] = {}
        self.report = Report()

    def leave(self, path: str, reason: str, operator: str = "") -> None:
        name = operator or f"{type(self._twin.get_submodule(path)).__name__}.forward"
        self.report += Report(left=(Leftover(name, path, reason),))

    def leave_uncaptured(self, path: str, error: CaptureError) -> None:
        self.leave(path, f"torch.export cannot capture it: {error.reason}", error.operator)

    def run(self) -> None:
        device = torch.device(str(self._options.device))
        parents, seen = [""], {id(self._twin)}
        while parents:
            level = {}
            for parent in parents:
                for path, part in _worth_compiling(self._twin.get_submodule(parent), parent):
                    if id(part) not in seen:
                        seen.add(id(part))
                        level[path] = part
            uses = observe(self._request, self._twin, list(level), device)
            parents = [
                path for path, part in level.items() if self._descends(path, part, uses[path])
            ]

    def _descends(self, path: str, part: nn.Module, use: Use) -> bool:
        """Compiles a submodule, or else says whether to try those within it."""
        kind = f"{type(part).__module__}.{type(part).__qualname__}"
        for pattern in self._options.torch_executed_modules:
            if names_module(pattern, path, kind):
                self.leave(path, f'torch_executed_modules has "{pattern}"')
                return False
        if use.obstacle:
            self.leave(path, use.obstacle)
            return True
        if not use.groups:
            if not part._modules:
                self.leave(path, "the example inputs never reach it")
            return True
        try:
            captures = [capture_request(g.request(part, path)) for g in use.groups[:_MOST_VARIANTS]]
        except CaptureError as error:
            self.leave_uncaptured(path, error)
            return True
        self.parts[path] = []
        for capture in captures:
            engines = [e for variants in self.parts.values() for v in variants for e in v.engines]
            compiled = assemble(capture, with_less_memory(self._options, engines), is_part=True)
            self.parts[path].append(compiled)
            self.report += compiled.report
        return False


class PartlyCompiledModule(CompiledModule):
    """A twin of the original, some of whose submodules have a compiled forward."""

    def __init__(
        self,
        request: Request,
        twin: nn.Module,
        parts: Mapping[str, list[CompiledModule]],
        options: CompileOptions,
        report: Report,
    ) -> None:
        dtypes = [example.tensor.dtype for example in request.examples]
        build = Build(request.subject.signature, dtypes, [], options, Architecture.of(twin))
        super().__init__(build, torch.device(str(options.device)), report)
        self._casts = {e.tensor.dtype: e.cast for e in request.examples if e.cast}
        self._parts = parts
        # Not through __setattr__, which would make the twin a child that `to` and `train` reach.
        vars(self).update(_twin=twin, _entry=entry_of(request, twin))
        for path, variants in parts.items():
            part = twin.get_submodule(path)
            part.forward = functools.partial(_dispatch, variants, part.forward)

    _twin: nn.Module
    _entry: Callable[..., Any]

    @property
    def engines(self) -> list[Engine]:
        return [e for variants in self._parts.values() for part in variants for e in part.engines]

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        return not self._build.options.dryrun

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._build.options.dryrun:
            raise InputError("a dry run builds nothing to call; compile without dryrun")
        given: list[torch.Tensor] = []
        call = flatten((args, kwargs), given)
        with torch.no_grad():
            moved = [x.to(self.device, self._casts.get(x.dtype)) for x in given]
            if all(a is b for a, b in zip(given, moved, strict=True)):
                return self._entry(*args, **kwargs)
            versions = [None if x.is_inference() else x._version for x in moved]
            args, kwargs = call.build(iter(moved))
            results: list[torch.Tensor] = []
            output = flatten(self._entry(*args, **kwargs), results)
            for old, new, version in zip(given, moved, versions, strict=True):
                if old is not new and (version is None or new._version != version):
                    old.copy_(new)
            home = self.device if any(x.device == self.device for x in given) else given[0].device
            return output.build(x.to(home) for x in results)

    def refit(self, weights: nn.Module | Mapping[str, torch.Tensor]) -> None:
        architecture = self._build.architecture
        state = architecture.checked_state(weights)
        old = tensors_by_key(self._twin)
        new: dict[int, torch.Tensor] = {}
        for key, tensor in old.items():
            if key in state and id(tensor) not in new:
                is_parameter = isinstance(tensor, nn.Parameter)
                new[id(tensor)] = _own(
                    state[key].to(tensor.dtype), is_parameter, self._build.options
                )
        if missing := [k for k, x in old.items() if k in architecture.listed and id(x) not in new]:
            raise InputError(f'refit needs every weight, and "{missing[0]}" is missing')
        refitted = []
        for path, variants in self._parts.items():
            own = tensors_by_key(self._twin.get_submodule(path))
            for part in variants:
                known = {*part._build.architecture.listed, *part._build.architecture.unlisted}
                given = {key: new[id(x)] for key, x in own.items() if key in known and id(x) in new}
                refitted.append((part, part._refitted(given)))
        for part, build in refitted:
            part._adopt(build)
        for tensor in old.values():
            tensor.data = new.get(id(tensor), tensor).data

    def _report_to(self, progress: Progress) -> None:
        for variants in self._parts.values():
            for part in variants:
                part._report_to(progress)

    def _write(self, folder: Path) -> dict[str, Any]:
        raise UnsupportedError(
            "this module cannot be saved, because it runs the original's Python code; make it "
            f"exportable, or compile its parts one by one:\n{self.report}"
        )


def _own(tensor: torch.Tensor, is_parameter: bool, options: CompileOptions) -> torch.Tensor:
    """Anything but a parameter is copied, since a call may change it."""
    with torch.inference_mode(False):
        copied = tensor.detach().to(
            options.device, copy=options.weights == "copy" or not is_parameter
        )
        return nn.Parameter(copied, requires_grad=False) if is_parameter else copied


def compile_submodules(
    request: Request, error: CaptureError, options: CompileOptions
) -> CompiledModule:
    """`error` is why the whole module could not be captured."""
    start = time.perf_counter()
    function, owner = request.subject.function, request.subject.owner
    if getattr(function, "__self__", function) is not owner:
        raise error
    check_layer_precisions(options, [path for path, _ in owner.named_modules()])
    twin = twin_of(owner, lambda x: _own(x, isinstance(x, nn.Parameter), options))
    # The twin keeps its weights for calls that no engine fits, so a copy would be a second one.
    compiler = _Compiler(request, twin, replace(options, shapes=None, weights="borrow"))
    compiler.leave_uncaptured("", error)
    require_nothing_left(compiler.report.left, options)
    compiler.run()
    report = Report(notes=tuple(mode_notes(owner))) + compiler.report
    report = replace(report, capture_seconds=time.perf_counter() - start - report.build_seconds)
    return PartlyCompiledModule(request, twin, compiler.parts, options, report)
