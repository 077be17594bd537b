"""Networks defined node by node."""

import copy
import gc
import weakref

import numpy as np
import pytest

import burnish
from graphs import MLP, assert_matches, mlp_inputs, normal, reference


def engine_of(network, device="cpu", **options):
    return burnish.build(network, device=device, optimization_level=0, **options)


def mlp_network():
    network = burnish.Network(opset=18)
    x = network.add_input("x", "float32", ("n", 32))
    offset = network.add_input("offset", np.float32, ("n", 8))
    body = network.add_node("Gemm", [x, normal(32, 64) / 6, normal(64)], name="body")
    head = network.add_node("MatMul", [network.add_node("Relu", [body]), normal(64, 8) / 8])
    network.add_output("y", network.add_node("Add", [head, offset]))
    largest = network.add_node("ReduceMax", [offset, np.array([1])], keepdims=False)
    network.add_output("label", network.add_node("Cast", [largest], to=np.int64))
    return network


def test_it_matches_the_same_model_from_onnx(device, tmp_path):
    engine = engine_of(mlp_network(), device)
    assert [port.axes for port in engine.inputs] == [("n", "32"), ("n", "8")]
    assert any("body" in layer.sources for layer in engine.layers())
    engine.save(tmp_path / "mlp.engine")
    for each in (engine, burnish.load(tmp_path / "mlp.engine", device=device)):
        assert_matches(each.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_attribute_kinds_omitted_inputs_and_several_outputs():
    network = burnish.Network(opset=19)
    x = network.add_input("x", "float32", (None, 4))
    left, right = network.add_node("Split", [x], outputs=2, axis=1, num_outputs=2)
    high = network.add_node("Constant", [], value=np.float32([[1, 2], [0.5, 3]])[1, 0, ...])
    scale = network.add_node("Constant", [], value_floats=[2, 0.5])
    padded = network.add_node("Pad", [right, np.array([0, 1, 0, 0])], mode="edge")
    network.add_output("clipped", network.add_node("Clip", [left, None, high]))
    network.add_output("leaky", network.add_node("LeakyRelu", [left], alpha=0.25))
    network.add_output("scaled", network.add_node("ai.onnx.Mul", [left, scale]))
    network.add_output("turned", network.add_node("Transpose", [padded], perm=(1, 0)))
    network.add_output("same", x)
    x = normal(3, 4)
    expected = {
        "clipped": np.minimum(x[:, :2], 0.5),
        "leaky": np.maximum(x[:, :2], x[:, :2] / 4),
        "scaled": x[:, :2] * np.float32([2, 0.5]),
        "turned": x[:, [2, 2, 3]].T,
        "same": x,
    }
    assert_matches(engine_of(network).run({"x": x}), expected)


@pytest.mark.parametrize("view", [np.asarray, np.transpose], ids=["dense", "strided"])
def test_weights_are_borrowed_and_kept_alive(view):
    weights = np.zeros((80, 80), np.float32)
    network = burnish.Network(opset=18)
    x = network.add_input("x", "float32", (2, 80))
    network.add_output("y", network.add_node("MatMul", [x, view(weights)]))
    weights[:] = normal(80, 80)
    alive = weakref.ref(weights)
    del weights
    engine = engine_of(network)
    del network
    gc.collect()
    x = normal(2, 80)
    assert_matches(engine.run({"x": x}), {"y": x @ view(normal(80, 80))})
    del engine
    gc.collect()
    assert alive() is None


def test_torch_parameters_and_types():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(8, 4)
    network = burnish.Network(opset=18)
    x = network.add_input("x", torch.float32, (2, 8))
    y = network.add_node("Gemm", [x, layer.weight.t(), layer.bias])
    network.add_output("y", network.add_node("Cast", [y], to=torch.float64))
    x = torch.from_numpy(normal(2, 8))
    torch.testing.assert_close(engine_of(network).run({"x": x})["y"].float(), layer(x))


def test_bodies_read_the_values_around_them(device):
    network = burnish.Network(opset=18)
    x = network.add_input("x", "float32", (3,))
    trips = network.add_input("trips", "int64", ())
    body = network.subgraph()
    trip = body.add_input("trips", "int64", ())
    go_on = body.add_input("go_on", "bool", ())
    total = body.add_input("x", "float32", (3,))
    first, later = body.subgraph(), body.subgraph()
    first.add_output("step", x)
    later.add_output("step", later.add_node("Mul", [total, x]))
    is_first = body.add_node("Equal", [trip, np.int64(0)])
    step = body.add_node("If", [is_first], then_branch=first, else_branch=later)
    body.add_output("again", go_on)
    body.add_output("y", body.add_node("Add", [total, step]))
    network.add_output("y", network.add_node("Loop", [trips, None, x], body=body))
    x = normal(3)
    outputs = engine_of(network, device).run({"x": x, "trips": np.int64(3)})
    assert_matches(outputs, {"y": 2 * x * (1 + x) ** 2})


def test_copies_are_independent():
    network = burnish.Network(opset=18)
    x = network.add_input("x", "float32", (2,))
    other = copy.copy(network)
    negated = network.add_node("Neg", [x])
    network.add_output("y", negated)
    other.add_output("y", other.add_node("Abs", [x]))
    ones = {"x": np.ones(2, np.float32)}
    assert [engine_of(each).run(ones)["y"][0] for each in (network, other)] == [-1, 1]
    other.add_output("z", negated)
    with pytest.raises(burnish.InputError, match="produces"):
        engine_of(other)


def foreign_value():
    return burnish.Network(opset=18).add_input("x", "float32", (2,))


MISTAKES = {
    "has an input or output": lambda net, x: net.add_output("x", x),
    'cannot be named ""': lambda net, x: net.add_input("", "float32", ()),
    "not an element type": lambda net, x: net.add_input("z", float, ()),
    "each size": lambda net, x: net.add_input("z", "float32", (-2,)),
    "must be a list": lambda net, x: net.add_node("Relu", x),
    "it is a float": lambda net, x: net.add_node("Add", [x, 1.0]),
    "another network": lambda net, x: net.add_node("Add", [x, foreign_value()]),
    "at least one output": lambda net, x: net.add_node("Relu", [x], outputs=0),
    "list of numbers or of strings": lambda net, x: net.add_node("Relu", [x], a=[1, "b"]),
    "does not fit in int64": lambda net, x: net.add_node("Relu", [x], a=2**63),
    "subgraph": lambda net, x: net.add_node("If", [x], then_branch=burnish.Network(18)),
    "its value is empty": lambda net, x: net.add_output("y", None),
    "no outputs": lambda net, x: engine_of(net),
    "no opset 99": lambda net, x: burnish.Network(opset=99),
    "cannot be extended": lambda net, x: burnish.Network.from_onnx_bytes(
        MLP.SerializeToString()
    ).add_input("z", "float32", ()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    network = burnish.Network(opset=18)
    with pytest.raises(burnish.InputError, match=message):
        MISTAKES[message](network, network.add_input("x", "float32", (2,)))


def test_the_build_names_the_node_whose_shapes_do_not_fit():
    network = burnish.Network(opset=18)
    x = network.add_input("x", "float32", (2, 3))
    network.add_output("y", network.add_node("MatMul", [x, normal(4, 5)], name="head"))
    with pytest.raises(burnish.InputError, match=r'network: node "head" \(MatMul'):
        engine_of(network)
