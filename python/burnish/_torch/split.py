"""Cuts a partitioned trace into a graph for each engine, and one that runs them all."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from burnish._torch.partition import Partition, is_scalar
from burnish._torch.sizes import Expression, encode, symbols_in
from burnish._torch.trace import Trace

_ops = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Segment:
    """One engine's graph.

    Attributes:
        inputs: The sizes of each placeholder that is given at run time, by its name.
        constants: The placeholders that are weights.
        in_place: By an output's index, the input that it overwrites.
    """

    graph: fx.GraphModule
    inputs: Mapping[str, Sequence[Expression]]
    constants: Sequence[str]
    in_place: Mapping[int, str]


@dataclass(frozen=True, eq=False)
class Split:
    """`glue` takes a launcher for each segment, the `held` weights, then the call's tensors."""

    segments: Sequence[Segment]
    glue: fx.GraphModule
    held: Sequence[str]


def _axes(node: fx.Node) -> list[Expression]:
    return [encode(size) for size in getattr(node.meta.get("val"), "shape", ())]


def _symbols(node: fx.Node) -> set[str]:
    found: set[str] = set()
    for value in torch.utils._pytree.tree_leaves(node.meta.get("val")):
        for size in getattr(value, "shape", [value]):
            if isinstance(size, torch.SymInt):
                found |= set(map(str, size.node.expr.free_symbols))
    return found


def retarget(graph: fx.GraphModule, old: torch.device, new: torch.device) -> fx.GraphModule:
    """Edits the graph so that what it made on one device it makes on another."""

    def moved(value: Any) -> Any:
        same = isinstance(value, torch.device) and value in (old, torch.device(old.type))
        return new if same else value

    for part in graph.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            part.recompile()
    return graph


class _Splitter:
    def __init__(self, trace: Trace, partition: Partition, device: torch.device) -> None:
        self._trace, self._partition, self._device = trace, partition, device
        graph = trace.graph.graph
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
        results: Any = graph.output_node().args[0]
        count = len(trace.mutated)
        self._updates: dict[str, fx.Node] = dict(zip(trace.mutated, results[:count], strict=True))
        self._results: list[Any] = list(results[count:])
        # What each stage reads from outside itself. The last entry is for the results.
        self._closures = [self._closure(stage) for stage in partition.stages]
        self._reads = [self._outside(nodes) for nodes in self._closures]
        self._final = self._outside(self._closure([graph.output_node()]))
        self._glue = fx.Graph()
        self._values: dict[fx.Node, fx.Node] = {}
        self._attributes: dict[str, fx.GraphModule] = {}

    def _closure(self, members: Iterable[fx.Node]) -> list[fx.Node]:
        """With the floating nodes that they need, in order."""
        pending = list(members)
        nodes = set(pending)
        while pending:
            for arg in pending.pop().all_input_nodes:
                if arg in self._partition.floating and arg not in nodes:
                    nodes.add(arg)
                    pending.append(arg)
        return sorted(nodes, key=self._order.__getitem__)

    def _outside(self, nodes: list[fx.Node]) -> list[fx.Node]:
        read = {arg for node in nodes for arg in node.all_input_nodes} - set(nodes)
        return sorted(read, key=self._order.__getitem__)

    def _is_constant(self, node: fx.Node) -> bool:
        return node.name in self._trace.weights and node.name not in self._updates

    def _with_size_sources(self, inputs: list[fx.Node], nodes: list[fx.Node]) -> list[fx.Node]:
        """Adds inputs of the call, so that each symbol is a whole axis of some input."""
        missing = set().union(*map(_symbols, inputs + nodes))
        for node in inputs:
            missing -= {size for size in _axes(node) if isinstance(size, str)}
        added = []
        for node in (self._placeholders[name] for name in self._trace.inputs):
            if node not in inputs and (found := missing & symbols_in(["", *_axes(node)])):
                missing -= found
                added.append(node)
        return inputs + added

    def _in_place(self, stage: int, outputs: list[fx.Node]) -> dict[int, str]:
        """An engine may overwrite a tensor if nothing else reads it, or the new value."""
        others = [reads for index, reads in enumerate(self._reads) if index != stage]
        elsewhere = set().union(*others, self._outside_results())
        values = list(self._updates.values())
        return {
            outputs.index(value): name
            for name, value in self._updates.items()
            if value in outputs
            and values.count(value) == 1
            and (target := self._placeholders[name]) in self._reads[stage]
            and target not in values
            and not self._is_away(target)
            and not elsewhere & {target, value}
            and target.meta["val"].dtype == value.meta["val"].dtype
            and _axes(target) == _axes(value)
        }

    def _outside_results(self) -> set[fx.Node]:
        results = [node for node in self._results if isinstance(node, fx.Node)]
        return {*results, *self._outside(self._closure(set(results) & self._partition.floating))}

    def _segment(self, stage: int) -> tuple[Segment, list[fx.Node], list[fx.Node]]:
        nodes, reads = self._closures[stage], self._reads[stage]
        needed = set(self._final).union(*self._reads[stage + 1 :])
        outputs = [node for node in self._partition.stages[stage] if node in needed]
        constants = [node for node in reads if self._is_constant(node)]
        inputs = self._with_size_sources([n for n in reads if not self._is_constant(n)], nodes)
        graph, copies = fx.Graph(), {}
        for node in inputs + constants:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for node, duplicate in copies.items():
            duplicate.name = node.name
        graph.output(tuple(copies[node] for node in outputs))
        segment = Segment(
            fx.GraphModule(self._trace.graph, graph),
            {node.name: _axes(node) for node in inputs},
            [node.name for node in constants],
            self._in_place(stage, outputs),
        )
        return segment, inputs, outputs

    def _value(self, node: fx.Node) -> fx.Node:
        """The glue's value for a node. A floating one is computed when it is first asked for."""
        if node not in self._values:
            for missing in self._closure([node]):
                if missing not in self._values:
                    self._copy(missing)
        return self._values[node]

    def _copy(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            body = self._trace.graph.get_submodule(str(node.target))
            self._attributes[node.name] = _bare_copy(body)
            self._values[node] = self._glue.create_node("get_attr", node.name)
            return
        if node.target is _ops.as_strided.default:
            self._restore_layout(node)
        duplicate = self._values[node] = self._glue.node_copy(node, self._value)
        duplicate.meta = {}
        # What an engine gives is dense, and a caller's tensor has any strides.
        if node.target in (_ops.view.default, _ops._unsafe_view.default):
            duplicate.target = _ops.reshape.default

    def _restore_layout(self, node: fx.Node) -> None:
        """Gives a tensor the order of axes in memory that it had when its strides were traced."""
        source = node.all_input_nodes[0]
        if getattr(source.target, "is_view", False):
            return
        order = list(source.meta["val"].dim_order())
        back = sorted(range(len(order)), key=order.__getitem__)
        value = self._glue.call_function(_ops.permute.default, (self._value(source), order))
        value = self._glue.call_function(_ops.contiguous.default, (value,))
        self._values[source] = self._glue.call_function(_ops.permute.default, (value, back))

    def _is_away(self, node: fx.Node) -> bool:
        """Whether the module itself put it on another device, as with `cpu()`."""
        value = node.meta.get("val")
        return isinstance(value, torch.Tensor) and value.device != self._trace.home

    def _moved(self, value: fx.Node, device: torch.device) -> fx.Node:
        return self._glue.call_function(_ops._to_copy.default, (value,), {"device": device})

    def _engine_input(self, node: fx.Node) -> fx.Node:
        value = self._value(node)
        if is_scalar(node):
            kind: dict[str, Any] = {"dtype": torch.int64, "device": self._device}
            return self._glue.call_function(_ops.scalar_tensor.default, (value,), kind)
        return self._moved(value, self._device) if self._is_away(node) else value

    def _launch(self, launcher: fx.Node, inputs: list[fx.Node], outputs: list[fx.Node]) -> None:
        results = self._glue.call_method("launch", (launcher, *map(self._engine_input, inputs)))
        for index, node in enumerate(outputs):
            value = self._glue.call_function(operator.getitem, (results, index))
            away = self._is_away(node)
            self._values[node] = self._moved(value, node.meta["val"].device) if away else value

    def _fresh(self, node: fx.Node) -> fx.Node:
        """Nobody may get a view of a weight, or of state that this call or a later one changes."""
        base = node
        in_torch = {member for stage in self._partition.stages[::2] for member in stage}
        while (base in in_torch or base in self._partition.floating) and (
            getattr(base.target, "is_view", False) or base.target is operator.getitem
        ):
            base = base.all_input_nodes[0]
        if base.op == "placeholder" and (base.name in self._updates or self._is_constant(base)):
            return self._glue.call_function(_ops.clone.default, (self._value(node),))
        return self._value(node)

    def split(self) -> Split:
        stages, trace = self._partition.stages, self._trace
        parts = {i: self._segment(i) for i in range(1, len(stages), 2) if stages[i]}
        launchers = {i: self._glue.placeholder(f"engine_{i // 2}") for i in parts}
        for name in [*trace.weights, *trace.inputs]:
            self._values[self._placeholders[name]] = self._glue.placeholder(name)
        weights = {name: self._values[self._placeholders[name]] for name in trace.weights}
        for index, stage in enumerate(stages):
            if index in parts:
                self._launch(launchers[index], *parts[index][1:])
            else:
                for node in stage:
                    self._copy(node)
        segments = [segment for segment, _, _ in parts.values()]
        done = {name for segment in segments for name in segment.in_place.values()}
        results = fx.map_arg(self._results, self._fresh)
        updates = {
            name: self._fresh(new) for name, new in self._updates.items() if name not in done
        }
        for name, value in updates.items():
            target = self._value(self._placeholders[name])
            self._glue.call_function(_ops.copy_.default, (target, value))
        self._glue.output(tuple(results))
        held = [name for name, node in weights.items() if node.users]
        for name in weights.keys() - held:
            self._glue.erase_node(weights[name])
        glue = retarget(fx.GraphModule(self._attributes, self._glue), trace.home, self._device)
        return Split(segments, glue, held)


def _bare_copy(body: torch.nn.Module) -> fx.GraphModule:
    """A branch or loop body, without the fake tensors of its trace."""
    assert isinstance(body, fx.GraphModule)
    graph = copy.deepcopy(body.graph)
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule({name: _bare_copy(part) for name, part in body.named_children()}, graph)


def split(trace: Trace, partition: Partition, device: torch.device) -> Split:
    return _Splitter(trace, partition, device).split()
