"""Walks an FX graph and hands each node to its converter."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from burnish._errors import InputError, UnsupportedError
from burnish._network import Network
from burnish._torch.aten.sizes import plain
from burnish._torch.aten.table import Call, converter_for, example_of, refuse_if, shape_of
from burnish._torch.aten.terms import HALVES, Emitter, Term

OPSET = 24
_DTYPES = {
    *HALVES,
    *(torch.float32, torch.float64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
# The result's example shows what these ask for, and the engine chooses its own layouts.
_DESCRIBE_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def refusal(node: fx.Node) -> str | None:
    """Why a call_function node cannot be converted, or None if it can.

    A `getitem` goes wherever the node that it picks from goes, and is never refused itself.
    """
    if node.target is operator.getitem:
        return None
    net = Emitter(None)
    try:
        _convert(Call(net, node, functools.partial(_stand_in, net)))
    except UnsupportedError as error:
        return str(error)
    return None


def add_graph(
    network: Network, graph: fx.GraphModule, constants: Mapping[str, torch.Tensor]
) -> None:
    """Fills an empty network of `OPSET`. Its outputs are "output0", "output1"...

    Placeholders named in `constants` are borrowed weights. The other tensors and the symbolic
    numbers are inputs under their own names. An output that is None has no port.
    """
    net = Emitter(network)
    placeholders = graph.graph.find_nodes(op="placeholder")
    results = convert_graph(net, graph, _add_inputs(net, network, placeholders, constants))
    for index, result in enumerate(results):
        if result is not None:
            network.add_output(f"output{index}", result.value)


def convert_graph(net: Emitter, graph: fx.GraphModule, inputs: Sequence[Any]) -> list[Term | None]:
    """Gives the flat outputs. Numbers among them become scalars."""
    values = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
    checks = []
    for node in graph.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        net.name = node_name(node)
        try:
            if node.op == "get_attr":
                values[node] = _attribute(net, graph, node)
            elif node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            else:
                values[node] = _convert(Call(net, node, values.__getitem__))
        except UnsupportedError as error:
            raise UnsupportedError(f'node "{net.name}" ({node.target}): {error}') from None
        if isinstance(values[node], Term) and example_of(node) is None and not node.users:
            checks.append(values[node])
    flat = tree_leaves(fx.node.map_arg(graph.graph.output_node().args[0], values.__getitem__))
    results = [x if x is None or isinstance(x, Term) else net.sizes.term(x) for x in flat]
    return [x and _after(checks, x) for x in results]


def _after(checks: Sequence[Term], x: Term) -> Term:
    """Only nodes that an output needs are imported. Needing a check's type costs nothing."""
    for check in checks:
        x = x.apply("CastLike", check.to(x.dtype))
    return x


def node_name(node: fx.Node) -> str:
    """Such as "layer1.0.conv1/conv2d_1"."""
    stack = node.meta.get("nn_module_stack")
    path = next(reversed(stack.values()))[0] if stack else ""
    if "[" in path:  # torch.compile writes L['self']._modules['layer1'][0].
        words = re.findall(r"\w+", path)[2:]
        path = ".".join(word for word in words if word != "_modules")
    return f"{path}/{node.name}" if path else node.name


def _add_inputs(
    net: Emitter,
    network: Network,
    placeholders: Sequence[fx.Node],
    constants: Mapping[str, torch.Tensor],
) -> list[Any]:
    values: list[Any] = []
    numbers = []
    for node in placeholders:
        example = example_of(node)
        if node.name in constants:
            values.append(_weight(net, constants[node.name]) if node.users else None)
        elif isinstance(example, torch.Tensor):
            shape = shape_of(example)
            axes = [size if isinstance(size, int) else str(size) for size in shape]
            value = network.add_input(node.name, example.dtype, axes)
            values.append(Term(net, value, example.dtype, shape))
        elif dtype := _SYMBOLIC.get(type(example)):
            value = network.add_input(node.name, dtype, [])
            numbers.append((plain(example), Term(net, value, dtype, [])))
            values.append(plain(example))
        elif example is None and node.users and "val" not in node.meta:
            raise InputError(f'the input "{node.name}" has no example; capture with torch.export')
        else:
            values.append(example)

    # The first source of a size is the one used. An axis is known without asking the device, and
    # one that is a plain symbol needs no arithmetic.
    tensors = [x for x in values if isinstance(x, Term)]
    sizes = [(x, i) for x in tensors for i, size in enumerate(x.shape) if not isinstance(size, int)]
    for x, axis in sorted(sizes, key=lambda each: sympy.count_ops(each[0].shape[each[1]])):
        net.sizes.learn_axis(x, axis)
    for formula, scalar in numbers:
        net.sizes.learn(formula, functools.partial(scalar.known_as, ()))
    return [_with_derived_sizes(x) if isinstance(x, Term) else x for x in values]


def _with_derived_sizes(x: Term) -> Term:
    """The engine takes an axis named "8*n" for a symbol. This makes it the formula."""
    if all(isinstance(size, int) or size.is_Symbol for size in x.shape):
        return x
    sizes = x.net.sizes
    listed = x.net.integers([sizes.from_parts(size) for size in x.shape])
    return x.apply("Reshape", listed, allowzero=1)


def _weight(net: Emitter, tensor: torch.Tensor) -> Term:
    value = net.network.add_constant(tensor) if net.network else None
    return Term(net, value, tensor.dtype, tensor.shape)


def _attribute(net: Emitter, graph: fx.GraphModule, node: fx.Node) -> Any:
    held = operator.attrgetter(str(node.target))(graph)
    return _weight(net, held) if isinstance(held, torch.Tensor) else held


def _stand_in(net: Emitter, node: fx.Node) -> Any:
    """What a node would have become, as far as a rehearsal needs to know."""

    def of(example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [of(each) for each in example]
        if isinstance(example, torch.Tensor):
            return Term(net, None, example.dtype, example.shape)
        return plain(example)

    if node.op == "get_attr" and node.graph.owning_module is not None:
        return _attribute(net, node.graph.owning_module, node)
    return of(example_of(node))


def _check_example(example: Any) -> None:
    if isinstance(example, list | tuple):
        for each in example:
            _check_example(each)
    elif isinstance(example, torch.Tensor):
        if example.dtype not in _DTYPES:
            raise UnsupportedError(f"{example.dtype} tensors are not supported")
        refuse_if(example.is_nested, "nested tensors are not supported")
        if example.layout != torch.strided:
            raise UnsupportedError(f"{example.layout} tensors are not supported")


def _converter(node: fx.Node) -> Callable[..., Any]:
    refuse_if(node.op != "call_function", "it is not a call of an ATen operator")
    schema = getattr(node.target, "_schema", None)
    refuse_if(schema is not None and schema.is_mutable, "it writes into one of its arguments")
    converter = converter_for(node.target)
    if converter is not None:
        return converter
    refuse_if(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()),
        "it draws from PyTorch's random number generator",
    )
    raise UnsupportedError("Burnish has no converter for this operator")


def _arguments(call: Call) -> tuple[list[Any], dict[str, Any]]:
    node = call.node
    given: Any = fx.node.map_arg((node.args, node.kwargs), call.lookup)
    args, kwargs = list(given[0]), dict(given[1])
    if isinstance(node.target, torch._ops.OpOverload):
        for argument in node.target._schema.arguments[len(args) :]:
            if not argument.kwarg_only:
                args.append(kwargs.pop(argument.name, argument.default_value))
    refuse_if(any(isinstance(x, complex) for x in args), "complex numbers are not supported")
    return args, {key: value for key, value in kwargs.items() if key not in _DESCRIBE_THE_RESULT}


def _convert(call: Call) -> Any:
    node = call.node
    converter = _converter(node)
    example = example_of(node)
    for source in node.all_input_nodes:
        known = source.op == "get_attr" or "val" in source.meta or "example_value" in source.meta
        refuse_if(not known, "the type of one of its arguments was not recorded")
        _check_example(example_of(source))
    several = isinstance(example, list | tuple)
    # Some later results, such as a generator's state, are only there for the backward pass.
    _check_example(example[:1] if several else example)
    args, kwargs = _arguments(call)
    result = converter(call, *args, **kwargs)
    if not several:
        return _conform(result, example)
    results = [result] if isinstance(result, Term) else list(result)
    results += [None] * (len(example) - len(results))
    for index, each in enumerate(results):
        if each is None and example[index] is not None and call.wants(index):
            raise UnsupportedError(f"its result {index} is used, and is not implemented")
    return [_conform(*pair) for pair in zip(results, example, strict=True)]


def _conform(result: Any, example: Any) -> Any:
    """Gives a result the type and shape that PyTorch recorded, and notes the sizes it reveals."""
    if not isinstance(result, Term) or example is None:
        return result
    if not isinstance(example, torch.Tensor):
        scalar = result.to(_SYMBOLIC.get(type(example), result.dtype)).reshape([])
        scalar.net.sizes.learn(plain(example), lambda: scalar)
        return plain(example)
    result = result.to(example.dtype).reshape(shape_of(example))
    result.net.sizes.learn_shape(result)
    return result
