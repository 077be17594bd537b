"""Compiles any module: as one graph if it can be captured, and else submodule by submodule."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from burnish._progress import reporting
from burnish._torch.assemble import announce, assemble
from burnish._torch.capture import Capture, CaptureError, capture_request, request_of
from burnish._torch.module import CompiledModule
from burnish._torch.options import CompileOptions, resolve_device
from burnish._torch.submodules import compile_submodules


def build_module(capture: Capture, options: CompileOptions) -> CompiledModule:
    """`options.shapes` gives profiles within the captured ranges."""
    compiled = assemble(capture, options)
    announce(compiled.report)
    return compiled


def compile_module(
    module: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: CompileOptions,
    dynamic_shapes: Any = None,
) -> CompiledModule:
    request = request_of(module, args, kwargs, dynamic_shapes, options.shapes)
    device = str(resolve_device(options.device or request.device))
    with reporting(options.progress) as progress:
        live = replace(options, device=device, progress=progress)
        progress("capturing", 0, 1)
        try:
            capture = capture_request(request)
        except CaptureError as error:
            compiled = compile_submodules(request, error, live)
        else:
            compiled = assemble(capture, live)
    if options.weights == "copy":
        gc.collect()  # Export's objects refer to the weights, and to each other.
    compiled._report_to(options.progress)
    announce(compiled.report)
    return compiled
