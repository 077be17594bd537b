"""LSTM, GRU and plain recurrent layers."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Term, concat


class TrueLstmShapes(torch.overrides.TorchFunctionMode):
    """To export under. PyTorch 2.11 traces an LSTM's final states with an axis too many.

    Whatever the model then did with them, `cat([h[0], h[1]], 1)` for one, would be traced wrongly.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.lstm and func is not aten.lstm.input:
            return result
        y, *states = result
        return y, *(state.reshape(state.shape[0], *state.shape[-2:]) for state in states)


def correct_states(lstm: fx.Node) -> None:
    """Gives the node's examples the shapes that `TrueLstmShapes` showed to the model."""
    y, *states = lstm.meta["val"]
    lstm.meta["val"] = (y, *(h.squeeze(1) if h.dim() == 4 else h for h in states))
    for item in lstm.users:
        item.meta["val"] = operator.getitem(lstm.meta["val"], item.args[1])


@dataclasses.dataclass(frozen=True)
class _Cell:
    op: str
    # For each of ONNX's gates, its position among PyTorch's.
    gates: Sequence[int]
    attributes: Mapping[str, Any]
    activation: str | None = None


def _by_direction(cell: _Cell, parameters: Sequence[Term]) -> Term:
    """Stacks one parameter of each direction, with the gates in ONNX's order."""
    width = parameters[0].shape[0] // len(cell.gates)
    ordered = [concat([x.narrow(0, i * width, width) for i in cell.gates], 0) for x in parameters]
    return concat([x.unsqueeze(0) for x in ordered], 0)


def recurrence(
    cell: _Cell, call: Call, x: Term, initial: Any, parameters: Sequence[Term], *options: Any
) -> list[Term]:
    has_bias, layers, dropout, training, bidirectional, batch_first = options
    refuse_if(training and dropout > 0 and layers > 1, "it is in training mode; call eval()")
    directions, each = 2 if bidirectional else 1, 4 if has_bias else 2
    refuse_if(len(parameters) != layers * directions * each, "proj_size is not implemented")
    parameters = [parameter.to(call.dtype) for parameter in parameters]
    states = [s.to(call.dtype) for s in ([initial] if isinstance(initial, Term) else initial)]
    x = (x.swap(0, 1) if batch_first else x).to(call.dtype)
    steps, batch, width = *x.shape[:2], states[0].shape[2]
    finals = []
    for layer in range(layers):
        own = parameters[layer * directions * each : (layer + 1) * directions * each]
        w, r, *biases = (_by_direction(cell, own[i::each]) for i in range(each))
        first = [state.narrow(0, layer * directions, directions) for state in states]
        y, *last = call.net.emit_many(
            cell.op,
            [x, w, r, concat(biases, 1) if biases else None, None, *first],
            [(x.dtype, (steps, directions, batch, width)), *((x.dtype, s.shape) for s in first)],
            hidden_size=width,
            direction="bidirectional" if bidirectional else "forward",
            activations=cell.activation and [cell.activation] * directions,
            **cell.attributes,
        )
        x = y.swap(1, 2).reshape((steps, batch, directions * width))
        finals.append(last)
    return [x.swap(0, 1) if batch_first else x, *(concat(s, 0) for s in zip(*finals, strict=True))]


for _overload, _cell in (
    (aten.lstm.input, _Cell("LSTM", (0, 3, 1, 2), {})),
    (aten.gru.input, _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1})),
    (aten.rnn_tanh.input, _Cell("RNN", (0,), {}, "Tanh")),
    (aten.rnn_relu.input, _Cell("RNN", (0,), {}, "Relu")),
):
    converts(_overload)(functools.partial(recurrence, _cell))
