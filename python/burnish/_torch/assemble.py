"""The second half of a compilation: from a capture to a module that runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from dataclasses import replace

import torch

from burnish._errors import InputError, UnsupportedError
from burnish._progress import reporting
from burnish._torch.aten import node_name
from burnish._torch.blueprint import Blueprint
from burnish._torch.capture import Capture
from burnish._torch.engines import (
    RefusedError,
    build_launcher,
    check_layer_precisions,
    with_less_memory,
)
from burnish._torch.launcher import Launcher
from burnish._torch.module import Build, CompiledModule
from burnish._torch.options import CompileOptions, resolve_device
from burnish._torch.partition import Partition, excluded_by, module_path, partition
from burnish._torch.plan import Plan, Recipe
from burnish._torch.report import Leftover, Report, describe
from burnish._torch.split import Segment, split
from burnish._torch.trace import Trace
from burnish._torch.weights import Keeper, retained

_log = logging.getLogger("burnish")


def require_nothing_left(left: tuple[Leftover, ...], options: CompileOptions) -> None:
    if left and options.require_full_compilation and not options.dryrun:
        raise UnsupportedError(
            f"require_full_compilation is set, but this would stay in PyTorch:\n{describe(left)}"
        )


def announce(report: Report) -> None:
    _log.log(logging.WARNING if report.left or report.notes else logging.INFO, "%s", report)


def _report_of(parts: Partition) -> Report:
    return Report(sum(map(bool, parts.stages[1::2])), parts.converted, parts.left)


def _identity(segment: Segment) -> tuple[object, ...]:
    return segment.graph.code, tuple(segment.in_place.items())


def _build_plan(
    trace: Trace,
    listed: Collection[str],
    options: CompileOptions,
    keeper: Keeper,
    earlier: list[Plan],
) -> tuple[Plan, Report]:
    """Partitions again each time that a node is refused. `listed` has the state_dict's keys."""
    device = torch.device(str(options.device))
    refused: dict[str, str] = {}
    built: dict[tuple[object, ...], tuple[Launcher, Blueprint]] = {}
    others = [launcher.engine for plan in earlier for launcher in plan.launchers]
    while True:
        parts = partition(trace, options, refused)
        require_nothing_left(parts.left, options)
        cut = split(trace, parts, device)
        segments = {_identity(segment): segment for segment in cut.segments}
        built = {key: built[key] for key in segments if key in built}
        try:
            for key, segment in segments.items():
                if key not in built:
                    left = with_less_memory(options, others + [x.engine for x, _ in built.values()])
                    built[key] = build_launcher(segment, trace.weights, trace.sizes, left)
            break
        except RefusedError as error:
            refused |= error.reasons
    state = frozenset(trace.mutated) & frozenset(trace.weights)
    held = {}
    for name in cut.held:
        tensor = trace.weights[name]
        place = device if tensor.device == trace.home else tensor.device
        held[name] = keeper.keep(tensor, place, name in state)
    unlisted = {
        name: tensor
        for name, tensor in trace.weights.items()
        if not any(key in listed for key in trace.keys.get(name, ()))
    }
    blueprints = [built[key][1] for key in segments]
    dtypes = {name: tensor.dtype for name, tensor in trace.weights.items()}
    plan = Plan(
        trace.sizes,
        trace.output,
        cut.glue,
        [built[key][0] for key in segments],
        held,
        [index for index, name in enumerate(trace.inputs) if name in trace.mutated],
        Recipe(blueprints, trace.keys, dtypes, retained(unlisted, options.weights), state),
    )
    return plan, _report_of(parts)


def _unused_exclusions(capture: Capture, options: CompileOptions) -> tuple[str, ...]:
    unused = dict.fromkeys([*options.torch_executed_ops, *options.torch_executed_modules])
    for node in capture.traces[0].graph.graph.nodes if unused else ():
        for entry in excluded_by(options, node) if node.op == "call_function" else ():
            unused.pop(entry, None)
    return tuple(f'"{entry}" is to run in PyTorch, but is not in the graph' for entry in unused)


def _traces_within(capture: Capture, shapes: object) -> list[Trace]:
    traces = [replace(trace, sizes=trace.sizes.with_profiles(shapes)) for trace in capture.traces]
    if not traces[0].sizes.profiles:
        raise InputError(
            f"shapes is {shapes}, which the module was not traced for; make those axes dynamic"
        )
    return [trace for trace in traces if trace.sizes.profiles]


def assemble(capture: Capture, options: CompileOptions, is_part: bool = False) -> CompiledModule:
    """A part of a larger module changes its buffers where they are, and not copies of them.

    The options may then name modules and operators that are in other parts.
    """
    start = time.perf_counter()
    device = resolve_device(options.device or capture.device)
    options = replace(options, device=str(device))
    traces = _traces_within(capture, options.shapes)
    notes = capture.notes
    if not is_part:
        nodes = capture.traces[0].graph.graph.nodes
        check_layer_precisions(options, [*map(node_name, nodes), *map(module_path, nodes)])
        notes += _unused_exclusions(capture, options)
    keeper = Keeper(options.weights != "borrow", is_part)
    plans: list[Plan] = []
    reports = []
    with reporting(options.progress) as progress:
        for trace in traces:
            if options.dryrun:
                reports.append(_report_of(partition(trace, options, {})))
            else:
                plan, report = _build_plan(
                    trace,
                    capture.architecture.listed,
                    replace(options, progress=progress),
                    keeper,
                    plans,
                )
                plans.append(plan)
                reports.append(report)
    if len(traces) > 1:
        notes += ("the module's code differs when a varying axis is 1, so that has its own engine",)
    report = sum(reports, Report(notes=notes, capture_seconds=capture.seconds))
    report = replace(report, build_seconds=time.perf_counter() - start)
    build = Build(capture.signature, capture.dtypes, plans, options, capture.architecture, is_part)
    return CompiledModule(build, device, report)
