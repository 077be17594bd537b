"""Builds and refits the engines of a plan."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from burnish import _arguments as check
from burnish._build import build
from burnish._engine import Engine
from burnish._errors import InputError, UnsupportedError
from burnish._network import Network
from burnish._torch import aten
from burnish._torch.blueprint import Blueprint, convert
from burnish._torch.launcher import Launcher
from burnish._torch.options import CompileOptions
from burnish._torch.sizes import Sizes, range_of
from burnish._torch.split import Segment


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
    _release_cached_memory(str(options.device))
    while True:
        try:
            network, blueprint = convert(segment.graph, constants)
            engine = _build(
                network, segment, replace(options, shapes=profiles, layer_precisions=patterns)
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
            return Launcher(engine, list(segment.inputs)), blueprint


def _build(network: Network, segment: Segment, options: CompileOptions) -> Engine:
    return build(
        network,
        device=str(options.device),
        precision=options.precision,
        layer_precisions=options.layer_precisions,
        shapes=options.shapes,
        threads=options.threads,
        optimization_level=options.optimization_level,
        workspace_limit=options.workspace_limit,
        timing_cache=options.timing_cache,
        disabled_libraries=options.disabled_libraries,
        progress=options.progress,
        weights=options.weights,
        memory_budget=options.memory_budget,
        in_place_outputs={f"output{i}": name for i, name in segment.in_place.items()},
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
