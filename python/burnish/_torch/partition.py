"""Decides which nodes of a trace run in which engine, and which stay in PyTorch."""

from __future__ import annotations

import fnmatch
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import fx

from burnish._torch import aten
from burnish._torch.options import CompileOptions
from burnish._torch.report import Leftover, counted
from burnish._torch.trace import Trace

# Asking the table rehearses a conversion, and one trace is partitioned many times.
_REFUSAL = "burnish_refusal"


@dataclass(frozen=True)
class Partition:
    """
    Attributes:
        stages: In running order. Even ones run in PyTorch, and each odd one is an engine.
        floating: Nodes that depend only on weights and sizes. Each stage that needs one computes it
            itself, so that a transposed weight or a size never crosses a cut.
    """

    stages: list[list[fx.Node]]
    floating: frozenset[fx.Node]
    converted: int
    left: tuple[Leftover, ...]


def is_scalar(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _modules_of(node: fx.Node) -> list[tuple[str, str]]:
    """The path and class of each module that the node is in, from the outermost."""
    return [
        (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
        for path, kind in (node.meta.get("nn_module_stack") or {}).values()
    ]


def module_path(node: fx.Node) -> str:
    modules = _modules_of(node)
    return modules[-1][0] if modules else ""


def operator_name(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        # An operator that writes to its arguments is wrapped in one that does not.
        wrapped = [arg for arg in node.args if isinstance(arg, torch._ops.OpOverload)]
        return str(wrapped[0]) if wrapped else f"higher_order.{target.__name__}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__  # type: ignore[union-attr]


def names_operator(pattern: str, name: str) -> bool:
    return f"{name}.".startswith(f"{pattern}.")


def names_module(pattern: str, path: str, kind: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern) or f".{kind}".endswith(f".{pattern}")


def excluded_by(options: CompileOptions, node: fx.Node) -> list[str]:
    """The entries of torch_executed_ops and torch_executed_modules that name the node."""
    return [op for op in options.torch_executed_ops if names_operator(op, operator_name(node))] + [
        pattern
        for pattern in options.torch_executed_modules
        if any(names_module(pattern, *module) for module in _modules_of(node))
    ]


def _reason_to_stay(
    node: fx.Node, staying: Mapping[fx.Node, str], options: CompileOptions
) -> str | None:
    """None for a node that is converted, and "" for one that only follows another."""
    held = [arg for arg in node.all_input_nodes if arg in staying]
    if _is_item(node):
        return "" if held else None
    if is_scalar(node) and any(map(is_scalar, held)):
        return ""
    if not is_scalar(node) and (entries := excluded_by(options, node)):
        option = "ops" if entries[0] in options.torch_executed_ops else "modules"
        return f'torch_executed_{option} has "{entries[0]}"'
    for arg in held:
        if is_scalar(arg) and not isinstance(arg.meta["val"], torch.SymInt):
            return "it takes a Python number that is computed in PyTorch" if node.users else ""
    if _REFUSAL not in node.meta:
        node.meta[_REFUSAL] = aten.refusal(node)
    return cast(str | None, node.meta[_REFUSAL])


def _staying(
    nodes: list[fx.Node], options: CompileOptions, refused: Mapping[str, str]
) -> dict[fx.Node, str]:
    staying: dict[fx.Node, str] = {}
    for node in nodes:
        reason = refused.get(node.name) or _reason_to_stay(node, staying, options)
        if reason is not None:
            staying[node] = reason
    # as_strided reads the memory around a view, which an engine's copy of the view lacks.
    for node in [n for n in staying if n.target is torch.ops.aten.as_strided.default]:
        while getattr((node := node.all_input_nodes[0]).target, "is_view", False):
            staying.setdefault(node, "as_strided in PyTorch reads through it")
    return staying


def _floating(trace: Trace, nodes: list[fx.Node], staying: Mapping[fx.Node, str]) -> set[fx.Node]:
    graph = trace.graph.graph
    results = set(graph.output_node().all_input_nodes)
    results |= {node.all_input_nodes[0] for node in results if _is_item(node)}
    fixed = {
        node
        for node in graph.find_nodes(op="placeholder")
        if node.name in trace.weights and node.name not in trace.mutated
    }
    floating = {node for node in graph.nodes if node.op == "get_attr"}
    for node in nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        constant = all(arg in fixed or arg in floating for arg in node.all_input_nodes)
        if node not in staying and (
            (is_scalar(node) and not _is_item(node))
            or (constant and not random and node not in results)
        ):
            floating.add(node)
    return floating


def _dependencies(
    nodes: list[fx.Node], floating: set[fx.Node], staying: Mapping[fx.Node, str]
) -> dict[fx.Node, set[fx.Node]]:
    """For each node that is placed, the placed ones that must come first."""
    needs: dict[fx.Node, set[fx.Node]] = {}
    last_effect = None
    for node in nodes:
        needs[node] = set()
        for arg in node.all_input_nodes:
            if arg in needs:
                needs[node] |= needs[arg] if arg in floating else {arg}
        if node in staying and node.is_impure():
            needs[node] |= {last_effect} if last_effect else set()
            last_effect = node
    return {node: before for node, before in needs.items() if node not in floating}


def _schedule(
    needs: Mapping[fx.Node, set[fx.Node]], staying: Mapping[fx.Node, str]
) -> list[list[fx.Node]]:
    """Uses as few stages as the dependencies allow, and within that keeps the traced order."""

    def at_least(stage: int, node: fx.Node) -> int:
        return stage + ((stage % 2 == 0) != (node in staying))

    earliest: dict[fx.Node, int] = {}
    for node, before in needs.items():
        earliest[node] = at_least(max((earliest[arg] for arg in before), default=0), node)
    last = max(earliest.values(), default=0)
    latest = dict.fromkeys(needs, last + last % 2)
    for node in reversed(list(needs)):
        latest[node] -= (latest[node] % 2 == 0) != (node in staying)
        for arg in needs[node]:
            latest[arg] = min(latest[arg], latest[node])
    stages: list[list[fx.Node]] = [[] for _ in range(last + 2)]
    placed: dict[fx.Node, int] = {}
    reached = 0
    for node, before in needs.items():
        if _is_item(node):
            placed[node] = placed[node.all_input_nodes[0]]
        else:
            floor = max((placed[arg] for arg in before), default=0)
            placed[node] = min(at_least(max(floor, reached), node), latest[node])
        reached = max(reached, placed[node])
        stages[placed[node]].append(node)
    return stages


def _live(graph: fx.Graph, staying: Iterable[fx.Node]) -> list[fx.Node]:
    """Without the assertions that an engine would skip, and what only they use."""
    live = {graph.output_node(), *(node for node in staying if not node.users)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live and node.op == "call_function"]


def _operators(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if not _is_item(node) and not is_scalar(node)]


def partition(trace: Trace, options: CompileOptions, refused: Mapping[str, str]) -> Partition:
    """`refused` has, by node name, the reasons that only a build could find."""
    graph = trace.graph.graph
    refused = dict(refused)
    while True:
        staying = _staying([n for n in graph.nodes if n.op == "call_function"], options, refused)
        nodes = _live(graph, staying)
        floating = _floating(trace, nodes, staying)
        stages = _schedule(_dependencies(nodes, floating, staying), staying)
        blocks = [_operators(stage) for stage in stages[1::2]]
        small = [block for block in blocks if 0 < len(block) < options.min_block_size]
        if not small or (options.require_full_compilation and not staying):
            break
        block = min(small, key=len)  # Without it, two other blocks may join.
        reason = (
            f"its block has {counted(len(block), 'operator')}, and min_block_size is "
            f"{options.min_block_size}"
        )
        refused |= {node.name: reason for node in block}
    left = tuple(
        Leftover(operator_name(node), module_path(node), staying[node])
        for node in nodes
        if staying.get(node)
    )
    converted = len(_operators(node for node in nodes if node not in staying))
    return Partition(stages, frozenset(floating), converted if any(blocks) else 0, left)
