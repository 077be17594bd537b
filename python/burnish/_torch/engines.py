"""Builds and refits the engines of a plan."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from burnish import _arguments as check
from burnish._build import build
from burnish._engine import Engine
from burnish._errors import InputError, UnsupportedError
from burnish._network import Network
from burnish._options import native_options
from burnish._progress import reporting
from burnish._torch import aten
from burnish._torch.blueprint import Blueprint, convert
from burnish._torch.launcher import Launcher
from burnish._torch.options import CompileOptions
from burnish._torch.recorder import Recorded, Recorder, identity_of
from burnish._torch.sizes import Sizes, range_of
from burnish._torch.split import Segment

_SHARED_OPTIONS = (
    "device", "precision", "layer_precisions", "shapes", "threads", "optimization_level",
    "workspace_limit", "timing_cache", "disabled_libraries", "weights", "memory_budget",
    "lifted_layers", "tune_streams",
)  # fmt: skip


class RefusedError(Exception):
    """The library will not build some nodes. `reasons` is by node name."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


def _computing(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "call_function"]


def _is_under(path: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


def check_layer_precisions(options: CompileOptions, paths: Sequence[str]) -> None:
    for pattern in check.texts_by_name("layer_precisions", options.layer_precisions):
        if not any(_is_under(path, pattern) for path in paths):
            examples = list(dict.fromkeys(filter(None, paths)))[-3:]
            raise InputError(
                f'layer_precisions has "{pattern}", which is the path of no module that runs; '
                f"the paths are like {examples}, and * matches any text"
            )


def _layer_precisions(segment: Segment, options: CompileOptions) -> dict[str, str]:
    """Nodes are named "path/operator", and a module's precision holds for those within it."""
    names = [aten.node_name(node) for node in _computing(segment.graph)]
    patterns: dict[str, str] = {}
    for path, precision in (options.layer_precisions or {}).items():
        for pattern in (path, f"{path}/*", f"{path}.*"):
            if fnmatch.filter(names, pattern):
                patterns.pop(pattern, None)
                patterns[pattern] = precision
    return patterns


def _refusals(segment: Segment, error: InputError) -> dict[str, str]:
    """The library lists unsupported nodes after each reason, and names an invalid one before it."""
    by_name = {aten.node_name(node): node.name for node in _computing(segment.graph)}
    found = [
        (m[2], m[1]) for m in re.finditer(r'^  (.*?): ("[^"]*"(, |$| and ).*)', str(error), re.M)
    ]
    found += re.findall(r'node ("[^"]*") (.*)', str(error))
    reasons = {
        by_name[name]: f"the builder refused it: {reason}"
        for names, reason in found
        for name in re.findall(r'"([^"]*)"', names)
        if name in by_name
    }
    if not reasons and isinstance(error, UnsupportedError):
        return dict.fromkeys(by_name.values(), f"the builder refused its block: {error}")
    return reasons


def _release_cached_memory(device: str) -> None:
    """The builder's budget is what the driver says is free."""
    if device != "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # Work that is still writing the weights must end too.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def build_launcher(
    segment: Segment, weights: Mapping[str, torch.Tensor], sizes: Sizes, options: CompileOptions
) -> tuple[Launcher, Blueprint]:
    profiles: list[Mapping[str, Sequence[Sequence[int]]]] = []
    for profile in sizes.profiles:
        ranges = {name: range_of(axes, profile) for name, axes in segment.inputs.items()}
        if ranges not in profiles:
            profiles.append(ranges)
    patterns = _layer_precisions(segment, options)
    constants = {name: weights[name] for name in segment.constants}
    options = _for_segment(replace(options, shapes=profiles), segment, constants)
    _release_cached_memory(str(options.device))
    while True:
        try:
            network, blueprint = convert(segment.graph, constants)
            launcher = _launcher(
                network, segment, constants, replace(options, layer_precisions=patterns)
            )
        except InputError as error:
            # A module such as Dropout has nodes in the graph, and none in the network.
            idle = [p for p in patterns if f'the layer pattern "{p}" matches no node' in str(error)]
            if idle:
                del patterns[idle[0]]
            elif reasons := _refusals(segment, error):
                raise RefusedError(reasons) from error
            else:
                raise
        else:
            return launcher, blueprint


def _for_segment(
    options: CompileOptions, segment: Segment, constants: Mapping[str, torch.Tensor]
) -> CompileOptions:
    """Keeps the lifted layers and the ranges that are this segment's."""
    nodes = dict.fromkeys(map(aten.node_name, _computing(segment.graph)))
    options = replace(options, lifted_layers=[x for x in options.lifted_layers if x.name in nodes])
    if not isinstance(options.calibration, Recorded):
        return options
    ranges = options.calibration.ranges_for(identity_of(segment, constants), nodes)
    return replace(
        options, calibration=ranges, quantize=None if ranges is None else options.quantize
    )


def _launcher(
    network: Network,
    segment: Segment,
    constants: Mapping[str, torch.Tensor],
    options: CompileOptions,
) -> Launcher:
    shared = {name: getattr(options, name) for name in _SHARED_OPTIONS}
    shared["in_place_outputs"] = {f"output{i}": name for i, name in segment.in_place.items()}
    if not isinstance(recorder := options.calibration, Recorder):
        engine = build(
            network,
            quantize=options.quantize,
            calibration=options.calibration,
            progress=options.progress,
            **shared,
        )
        return Launcher(engine, list(segment.inputs))
    # In a lower precision, an overflow here would reach the samples of the engines that follow.
    exact: dict[str, Any] = shared | {"precision": None, "optimization_level": 0}
    engine = build(network, progress=options.progress, **exact)
    with reporting(False) as report:
        native = native_options(report, **shared)
    return recorder.launcher(
        identity_of(segment, constants), engine, segment, network._native, native
    )


def refit_launcher(
    old: Launcher,
    blueprint: Blueprint,
    weights: Mapping[str, torch.Tensor],
    options: CompileOptions,
) -> Launcher:
    if not blueprint.has_weights:
        return old
    _release_cached_memory(old.engine.device)
    engine = old.engine.refit(
        blueprint.network(weights),
        weights=options.weights,
        memory_budget=options.memory_budget,
        progress=options.progress,
    )
    return Launcher(engine, old.inputs)


def with_less_memory(options: CompileOptions, engines: Iterable[Engine]) -> CompileOptions:
    """Several engines share one budget."""
    if not options.memory_budget:
        return options
    taken = sum(engine.stats.weight_bytes - engine.stats.borrowed_bytes for engine in engines)
    return replace(options, memory_budget=max(1, options.memory_budget - taken))
