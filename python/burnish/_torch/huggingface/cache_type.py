"""Gives a captured step's cache the type that attention will compute in.

An engine of a lower precision than the model's would otherwise convert the cache at each step.
"""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import fx

from burnish._torch.capture import Capture
from burnish._torch.options import CompileOptions
from burnish._torch.trace import Trace

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def cache_type(capture: Capture, options: CompileOptions) -> torch.dtype | None:
    """None if the cache keeps the model's type, as it must if any other operator reads it."""
    writes = [
        node
        for trace in capture.traces
        for node in trace.graph.graph.nodes
        if node.target is torch.ops.burnish.write_cache.default
    ]
    readers = {user.target for node in writes for user in node.users if user.op != "output"}
    known = readers == {torch.ops.burnish.cached_attention.default}
    return _TYPES.get(str(options.precision)) if known and not options.layer_precisions else None


def _retyped(trace: Trace, dtype: torch.dtype) -> Trace:
    graph = copy.deepcopy(trace.graph.graph)
    for write in graph.find_nodes(op="call_function", target=torch.ops.burnish.write_cache.default):
        for node in (write, write.all_input_nodes[0]):
            example = node.meta["val"]
            with example.fake_mode:
                node.meta["val"] = example.to(dtype)
    return replace(trace, graph=fx.GraphModule(trace.graph, graph))


def with_cache_type(capture: Capture, dtype: torch.dtype) -> Capture:
    leaves = zip(capture.signature.leaf_names, capture.dtypes, strict=True)
    return replace(
        capture,
        dtypes=[dtype if name.startswith("cache") else old for name, old in leaves],
        traces=[_retyped(trace, dtype) for trace in capture.traces],
    )
