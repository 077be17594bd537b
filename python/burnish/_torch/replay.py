"""Lets an ExportedProgram be traced like any other callable, with its module paths kept."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from burnish._errors import InputError
from burnish._torch.inputs import UNBOUNDED, Axis


def replay(graph: fx.GraphModule, leaves: Sequence[Any]) -> Any:
    """Runs node by node, so that a trace of it inherits each node's module path."""
    with fx.traceback.preserve_node_meta():
        return fx.Interpreter(graph).run(*leaves, enable_io_processing=False)


class ReplayedProgram:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self.module: Any = program.module()
        self.__signature__ = inspect.signature(self.module.forward)

    def example_call(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if self._program.example_inputs is None:
            raise InputError("the ExportedProgram has no example inputs; pass some")
        args, kwargs = self._program.example_inputs
        return args, kwargs

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        spec: Any = self._program.call_spec.in_spec
        values = list(self.__signature__.bind(*args, **kwargs).arguments.values())
        count = spec.child(0).num_children
        named = dict(zip(spec.child(1).context, values[count:], strict=True))
        return tree_flatten_spec((tuple(values[:count]), named), spec)

    def axes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, dict[int, Axis]]:
        """By the id of each tensor of a call, the axes that were exported as dynamic."""
        ranges = self._program.range_constraints
        axes: dict[int, dict[int, Axis]] = {}
        nodes = self.module.graph.find_nodes(op="placeholder")
        for leaf, node in zip(self._leaves(args, kwargs), nodes, strict=True):
            for index, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    span = ranges.get(size.node.expr) or bound_sympy(size.node.expr, ranges)
                    # Export writes 2 for "no lower limit", and its own module then takes 1.
                    low = int(span.lower) if span.lower > 2 else 1
                    high = int(span.upper) if span.upper < UNBOUNDED - 1 else UNBOUNDED
                    axes.setdefault(id(leaf), {})[index] = Axis(low, high, may_be_fixed=True)
        return axes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = replay(self.module, self._leaves(args, kwargs))
        return pytree.tree_unflatten(outputs, self._program.call_spec.out_spec)
