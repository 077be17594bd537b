"""How a network is made, without its weights. A refit follows it again with other ones."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from burnish._core import Value
from burnish._network import Network
from burnish._torch import aten


@dataclass(frozen=True, eq=False)
class Blueprint:
    """Each step is the network that it adds to, a kind, and that kind's arguments.

    Networks and values are numbered together, in the order in which the steps make them.
    """

    opset: int
    steps: Sequence[Sequence[Any]]

    @property
    def has_weights(self) -> bool:
        return any(step[1] == "weight" for step in self.steps)

    def network(self, weights: Mapping[str, torch.Tensor]) -> Network:
        root = Network(self.opset)
        made: list[Any] = [root]
        for scope, *step in self.steps:
            network = made[scope]
            match step:
                case "input", name, dtype, shape:
                    made.append(network.add_input(name, dtype, shape))
                case "weight", name:
                    made.append(network.add_constant(weights[name]))
                case "constant", array:
                    made.append(network.add_constant(array))
                case ["subgraph"]:
                    made.append(network.subgraph())
                case "node", op, inputs, keywords, bodies:
                    values = [None if index is None else made[index] for index in inputs]
                    graphs = {key: made[index] for key, index in bodies.items()}
                    made += network.add_node(op, values, **keywords, **graphs)
                case "output", name, index:
                    network.add_output(name, made[index])
        return root


class _Journal:
    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.steps: list[Sequence[Any]] = []
        self.weight_names = {id(tensor): name for name, tensor in weights.items()}
        # Each object is held with its number, so that no other one gets its id.
        self._numbers: dict[int, tuple[int, object]] = {}

    def add(self, *made: object) -> None:
        for each in made:
            self._numbers[id(each)] = len(self._numbers), each

    def number(self, made: object) -> int:
        return self._numbers[id(made)][0]

    def close(self) -> None:
        """The networks refer back to it, and such a cycle would keep the weights alive."""
        self._numbers.clear()


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, list | tuple | range):
        return [_plain(item) for item in attribute]
    if isinstance(attribute, numbers.Integral):
        return int(attribute)
    return float(attribute) if isinstance(attribute, numbers.Real) else attribute


class _Recorded(Network):
    """A network that notes each call in a journal. Its nodes take only values and None."""

    def __init__(self, network: Network, journal: _Journal) -> None:
        self._native, self._journal = network._native, journal
        journal.add(self)

    def _note(self, step: Sequence[Any], *made: Value) -> None:
        self._journal.steps.append([self._journal.number(self), *step])
        self._journal.add(*made)

    def add_input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Value:
        value = super().add_input(name, dtype, shape)
        self._note(["input", name, dtype, list(shape)], value)
        return value

    def add_constant(self, array: Any) -> Value:
        value, name = super().add_constant(array), self._journal.weight_names.get(id(array))
        self._note(["constant", array] if name is None else ["weight", name], value)
        return value

    def add_node(self, op: str, inputs: Sequence[Any], /, **keywords: Any) -> Any:
        values = super().add_node(op, inputs, **keywords)
        number = self._journal.number
        bodies = {key: number(x) for key, x in keywords.items() if isinstance(x, Network)}
        others = {key: _plain(x) for key, x in keywords.items() if key not in bodies}
        sources = [None if value is None else number(value) for value in inputs]
        self._note(["node", op, sources, others, bodies], *values)
        return values

    def add_output(self, name: str, value: Any) -> None:
        super().add_output(name, value)
        self._note(["output", name, self._journal.number(value)])

    def subgraph(self) -> Network:
        self._note(["subgraph"])
        return _Recorded(super().subgraph(), self._journal)


def convert(
    graph: fx.GraphModule, weights: Mapping[str, torch.Tensor]
) -> tuple[Network, Blueprint]:
    """Placeholders that are named in `weights` are constants."""
    network, journal = Network(aten.OPSET), _Journal(weights)
    try:
        aten.add_graph(_Recorded(network, journal), graph, weights)
    finally:
        journal.close()
    return network, Blueprint(aten.OPSET, journal.steps)
