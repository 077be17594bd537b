"""Brings an exported program into the form that the table reads.

Tracing again takes longer than the export did, so the usual cases are rewritten on the graph.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from burnish._torch.aten.pointwise import DROPOUTS, promoted
from burnish._torch.aten.recurrent import correct_states
from burnish._torch.aten.table import aten, converter_for, example_of
from burnish._torch.aten.terms import Emitter, Term

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def prepare(program: ExportedProgram) -> ExportedProgram:
    """An equal program that is functional, and decomposed only where the table has no row."""
    flat = _flattened(program)
    if _remove_mutation(flat.graph) and not _needs_tracing(flat.graph_module):
        return flat
    return _flattened(flat.run_decompositions(_decompositions()))


def _graphs(module: fx.GraphModule) -> Iterator[fx.Graph]:
    return (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))


def _needs_tracing(module: fx.GraphModule) -> bool:
    targets = {node.target for graph in _graphs(module) for node in graph.nodes}
    if _NO_GRAD in targets or _AUTOCAST in targets:
        return True
    overloads = [target for target in targets if isinstance(target, torch._ops.OpOverload)]
    if any(target._schema.is_mutable for target in overloads):
        return True
    missing = [target for target in overloads if converter_for(target) is None]
    return bool(missing) and not _decompositions().keys().isdisjoint(missing)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Random operators stay whole, so that they draw what they would have."""
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    return {
        target: function
        for target, function in table.items()
        if converter_for(target) is None and torch.Tag.nondeterministic_seeded not in target.tags
    }


def _flattened(program: ExportedProgram) -> ExportedProgram:
    """A copy without metadata checks, and without the wrappers that change no result."""
    old = program.graph_module
    graph = fx.Graph()
    graph.output(_copy_nodes(old, graph, "", None))
    for node in graph.nodes:
        _normalize(node)
    result = copy.copy(program)
    result._graph_module = _LazyGraphModule(old, graph)
    result._graph_module.meta.update(old.meta)
    signature = program.graph_signature
    specs = [
        dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))
        if isinstance(node, fx.Node)
        else spec
        for spec, node in zip(signature.output_specs, _outputs(graph), strict=True)
    ]
    result._graph_signature = dataclasses.replace(signature, output_specs=specs)
    return result


def _normalize(node: fx.Node) -> None:
    if node.target is aten.lstm.input:
        correct_states(node)
    elif node.target is aten.detach_.default:
        node.target = aten.detach.default
    elif getattr(node.target, "overloadpacket", None) in DROPOUTS and node.args[2] is False:
        # It returns its argument, which its schema does not say and a trace takes for a copy.
        node.target, node.args = aten.alias.default, node.args[:1]


def _outputs(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _inlined(node: fx.Node) -> Sequence[Any] | None:
    """A wrapper's body and operands. Where autocast is on, only tracing reveals the casts."""
    if node.target is _NO_GRAD:
        return node.args[1:]
    return node.args[4:] if node.target is _AUTOCAST and not node.args[2] else None


def _copy_nodes(
    module: fx.GraphModule, graph: fx.Graph, prefix: str, operands: Iterator[Any] | None
) -> Any:
    """Appends the module's nodes to the graph, and returns its outputs there."""
    copies: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "output" or node.target is aten._assert_tensor_metadata.default:
            continue
        if node.op == "placeholder" and operands is not None:
            copies[node] = next(operands)
        elif wrapped := _inlined(node):
            path = wrapped[0].target
            given = iter(fx.node.map_arg(wrapped[1:], copies.__getitem__))
            copies[node] = _copy_nodes(getattr(module, path), graph, f"{prefix}{path}.", given)
        elif node.target is operator.getitem and _inlined(node.args[0]):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.op != "get_attr":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                copies[node].name = node.name
        elif not all(map(_inlined, node.users)):
            copies[node] = graph.node_copy(node)
            copies[node].target = prefix + node.target
    return fx.node.map_arg(_outputs(module.graph), copies.__getitem__)


@functools.cache
def _functional_twin(target: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`."""
    name = target.overloadpacket.__name__
    if target.namespace != "aten" or torch.Tag.inplace_view in target.tags:
        return None
    if name.startswith("__i"):
        name = "__" + name[3:]
    elif name.endswith("_"):
        name = name[:-1]
    packet = getattr(aten, name, None)

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    twins = [getattr(packet, each) for each in packet.overloads()] if packet else []
    fitting = (t for t in twins if not t._schema.is_mutable and signature(t) == signature(target))
    return next(fitting, None)


def _keeps_type(node: fx.Node) -> bool:
    """In place, `half += single` gives a half and `x.lt_(y)` no boolean. Their twins differ."""
    target: Any = node.target
    if torch.Tag.pointwise not in _functional_twin(target).tags:
        return True
    name = target.overloadpacket.__name__
    if name.startswith("logical_") or name in ("eq_", "ne_", "lt_", "le_", "gt_", "ge_"):
        return bool(example_of(node).dtype == torch.bool)
    examples = [x for x in map(example_of, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    terms = [Term(Emitter(None), None, x.dtype, x.shape) for x in examples]
    return bool(promoted(*terms) == example_of(node).dtype)


def _storages(node: fx.Node) -> set[int]:
    tensors = [x for x in tree_leaves(example_of(node)) if isinstance(x, torch.Tensor)]
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


def _may_alias(node: fx.Node) -> list[fx.Node]:
    """The arguments whose memory the result may share.

    Examples show this, except in a program that was loaded from a file. Schemas declare it, except
    for a composite operator that at times returns its argument, such as einsum.
    """
    sources = node.all_input_nodes
    if not isinstance(node.target, torch._ops.OpOverload):
        return sources
    if any(result.alias_info for result in node.target._schema.returns):
        return sources[:1] if isinstance(node.args[0], fx.Node) else sources
    own = _storages(node)
    return [source for source in sources if own & _storages(source)]


def _remove_mutation(graph: fx.Graph) -> bool:
    """Makes in-place operators functional. False if the graph could tell the difference."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        if node.target._schema.is_mutable:
            twin = _functional_twin(node.target)
            if twin is None or not _keeps_type(node) or _is_observed(node, position):
                return False
            node.target = twin
            node.meta["was_in_place"] = True
    return True


def _is_observed(write: fx.Node, position: dict[fx.Node, int]) -> bool:
    """Whether the caller, or a later node by way of an older alias, sees the memory written."""
    pending: list[Any] = [write.args[0]]
    seen = {write}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op != "call_function" or any(position[u] > position[write] for u in node.users):
            return True
        # An earlier write was the last use of every alias before it.
        if not node.meta.get("was_in_place"):
            pending += _may_alias(node)
        pending += [user for user in node.users if node in _may_alias(user)]
    return False
