"""An engine takes and gives only tensors. This wraps a model whose edges have other values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from burnish._errors import InputError, UnsupportedError


def _is_container(kind: onnx.TypeProto) -> bool:
    return kind.WhichOneof("value") in ("sequence_type", "optional_type")


def is_plain(inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[onnx.ValueInfoProto]) -> bool:
    """Whether the model can be built as it is, with no inputs at hand."""
    return not any(_is_container(port.type) for port in outputs) and not any(
        _is_container(port.type)
        or (port.type.HasField("tensor_type") and not port.type.tensor_type.HasField("shape"))
        for port in inputs
    )


class FlatModel:
    """A copy of a model for one call, with an input of fixed shape for each tensor in `feeds`."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Iterable[onnx.ValueInfoProto],
        feeds: Mapping[str, Any],
    ) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self._graph = self.model.graph
        self.feeds: dict[str, Any] = {}
        del self._graph.input[:]
        del self._graph.node[:]
        for port in inputs:
            self._add_input(port.name, port.type, feeds[port.name])
        # The flat models of one model differ only in what has been added so far.
        self.key = tuple(
            part.SerializeToString() for part in [*self._graph.input, *self._graph.node]
        )
        self._graph.node.extend(model.graph.node)
        for port in model.graph.output:
            self._add_summary(port)

    def _add_node(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self._graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def _add_input(self, name: str, kind: onnx.TypeProto, value: Any) -> str:
        if kind.HasField("optional_type"):
            inner = kind.optional_type.elem_type
            if value is None:
                return self._add_node("Optional", [], name, type=inner)
            return self._add_node("Optional", [self._add_input(f"{name}[]", inner, value)], name)
        if kind.HasField("sequence_type"):
            inner = kind.sequence_type.elem_type
            if not isinstance(value, list | tuple):
                raise InputError(f'input "{name}" is a sequence; pass a list of arrays')
            if not value:
                return self._add_node("SequenceEmpty", [], name, dtype=inner.tensor_type.elem_type)
            items = [self._add_input(f"{name}[{i}]", inner, item) for i, item in enumerate(value)]
            return self._add_node("SequenceConstruct", items, name)
        if not kind.HasField("tensor_type"):
            raise UnsupportedError(f'input "{name}" is a map or sparse; export it as a tensor')
        code = kind.tensor_type.elem_type
        self._graph.input.append(helper.make_tensor_value_info(name, code, np.shape(value)))
        self.feeds[name] = value
        return name

    def _add_summary(self, port: onnx.ValueInfoProto) -> None:
        """An empty sequence or optional gives no tensor, so another output says what it held."""
        if _is_container(port.type):
            op = "OptionalHasElement" if port.type.HasField("optional_type") else "SequenceLength"
            name = self._add_node(op, [port.name], f"{port.name}?")
            self._graph.output.append(helper.make_empty_tensor_value_info(name))


def gather(port: onnx.ValueInfoProto, tensors: Mapping[str, Any]) -> Any:
    """An output's value. An engine gives a sequence as "name.0", "name.1" and so on."""
    if port.name in tensors:
        return tensors[port.name]
    if port.type.HasField("optional_type") and not tensors[f"{port.name}?"]:
        return None
    names = (f"{port.name}.{index}" for index in itertools.count())
    return [tensors[name] for name in itertools.takewhile(tensors.__contains__, names)]
