"""torch.cond."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from burnish._network import Network
from burnish._torch.aten.convert import convert_graph
from burnish._torch.aten.table import Call, converts, refuse_if, shape_of
from burnish._torch.aten.terms import Operand, Term


def _branch(call: Call, graph: fx.GraphModule, operands: Sequence[Any]) -> Network | None:
    with call.net.body() as body:
        for index, result in enumerate(convert_graph(call.net, graph, operands)):
            if body is not None and result is not None:
                body.add_output(f"output{index}", result.value)
    return body


@converts(torch.ops.higher_order.cond)
def cond(
    call: Call, condition: Operand, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Any
) -> list[Term]:
    tensors = all(isinstance(example, torch.Tensor) for example in call.examples)
    refuse_if(not tensors, "a branch that returns something else than tensors is not implemented")
    return call.net.emit_many(
        "If",
        [call.net.term(condition, torch.bool).reshape([])],
        [(example.dtype, shape_of(example)) for example in call.examples],
        then_branch=_branch(call, then, operands),
        else_branch=_branch(call, otherwise, operands),
    )
