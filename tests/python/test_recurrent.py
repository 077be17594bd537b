"""LSTM, GRU and RNN against ONNX Runtime and PyTorch."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import burnish
from exporting import export
from graphs import assert_matches, normal, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH, HIDDEN = 3, 5
BOTH = {"direction": "bidirectional"}

# The operator, its optional inputs, and its attributes.
CASES = {
    "rnn_plain": ("RNN", "", {}),
    "rnn_reverse_lengths": ("RNN", "b lengths h", {"direction": "reverse"}),
    "rnn_two_activations": ("RNN", "b lengths h", BOTH | {"activations": ["Relu", "Softsign"]}),
    "gru_both": ("GRU", "b h", BOTH),
    "gru_reset_last": ("GRU", "b lengths h", BOTH | {"linear_before_reset": 1}),
    "gru_reset_last_no_bias": ("GRU", "", {"linear_before_reset": 1, "clip": 0.4}),
    "gru_parameters": (
        "GRU",
        "b",
        {
            "activations": ["HardSigmoid", "ScaledTanh"],
            "activation_alpha": [0.3, 0.8],
            "activation_beta": [0.4, 1.5],
        },
    ),
    "lstm_everything": ("LSTM", "b lengths h c p", BOTH),
    "lstm_clip": ("LSTM", "b h c p", {"clip": 0.3, "direction": "reverse"}),
    "lstm_coupled": ("LSTM", "b c", {"input_forget": 1}),
    "lstm_activations": (
        "LSTM",
        "b lengths",
        BOTH
        | {
            "activations": ["Sigmoid", "Elu", "LeakyRelu", "Sigmoid", "Affine", "Softplus"],
            "activation_alpha": [0.7, 0.2, 0.5],
            "activation_beta": [0.1],
        },
    ),
}


def layer(name, steps="steps", batch="batch", layout=0):
    op, optional, attributes = CASES[name]
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * HIDDEN
    given = ["x", "w", "r", *optional.split()]
    order = ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if op == "LSTM" else 6]
    outputs = ["y", "last_h", "last_c"][: 3 if op == "LSTM" else 2]
    node = helper.make_node(
        op,
        [each if each in given else "" for each in order],
        outputs,
        hidden_size=HIDDEN,
        layout=layout,
        **attributes,
    )
    weights = {
        "w": normal(directions, rows, WIDTH) / 2,
        "r": normal(directions, rows, HIDDEN) / 4,
        "b": normal(directions, 2 * rows) / 2,
        "p": normal(directions, 3 * HIDDEN) / 2,
    }
    state = [batch, directions, HIDDEN] if layout else [directions, batch, HIDDEN]
    inputs = {
        "x": (TensorProto.FLOAT, [batch, steps, WIDTH] if layout else [steps, batch, WIDTH]),
        "lengths": (TensorProto.INT32, [batch]),
        "h": (TensorProto.FLOAT, state),
        "c": (TensorProto.FLOAT, state),
    }
    graph = helper.make_graph(
        [node],
        name,
        [helper.make_tensor_value_info(k, *v) for k, v in inputs.items() if k in given],
        [helper.make_empty_tensor_value_info(each) for each in outputs],
        [numpy_helper.from_array(v, k) for k, v in weights.items() if k in given],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def feed(name, steps, batch):
    _, optional, attributes = CASES[name]
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    inputs = {
        "lengths": np.array([steps, 1, 0, steps // 2][:batch], np.int32),
        "h": normal(directions, batch, HIDDEN, seed=1),
        "c": normal(directions, batch, HIDDEN, seed=2),
    }
    return {"x": normal(steps, batch, WIDTH)} | {
        key: value for key, value in inputs.items() if key in optional.split()
    }


def build(model, device, **options):
    return burnish.build(model, device=device, optimization_level=0, **options)


@pytest.mark.parametrize("name", CASES)
def test_any_length_and_batch(name, device):
    model = layer(name)
    engine = build(model, device)
    for steps, batch in [(7, 4), (1, 1), (12, 2)]:
        inputs = feed(name, steps, batch)
        assert_matches(engine.run(inputs), reference(model, inputs))


@pytest.mark.parametrize("steps", [1, 3, 9])
@pytest.mark.parametrize("name", ["rnn_two_activations", "gru_reset_last", "lstm_everything"])
def test_fixed_length_with_the_batch_first(name, steps, device):
    inputs = feed(name, steps, 4)
    expected = reference(layer(name), inputs)
    expected = {k: np.moveaxis(v, -2, 0) for k, v in expected.items()}
    inputs = {k: v if k == "lengths" else v.swapaxes(0, 1) for k, v in inputs.items()}
    assert_matches(build(layer(name, steps, 4, layout=1), device).run(inputs), expected)


@pytest.mark.parametrize("name", ["gru_both", "lstm_everything"])
def test_fp16_after_loading(name, device, tmp_path):
    model = layer(name)
    build(model, device, precision="fp16").save(tmp_path / "model.engine")
    inputs = feed(name, 40, 4)
    outputs = burnish.load(tmp_path / "model.engine", device=device).run(inputs)
    assert_matches(outputs, reference(model, inputs), "fp16")


def test_no_steps_give_back_the_initial_state():
    inputs = feed("gru_both", 0, 2)
    shapes = {"x": ((0, 2, WIDTH), (4, 2, WIDTH), (8, 2, WIDTH))}
    for engine in (
        build(layer("gru_both", 0, 2), "cpu"),
        build(layer("gru_both", batch=2), "cpu", shapes=shapes),
    ):
        outputs = engine.run(inputs)
        assert outputs["y"].shape == (0, 2, 2, HIDDEN)
        np.testing.assert_array_equal(outputs["last_h"], inputs["h"])


def test_weights_of_the_wrong_shape_are_named():
    model = layer("gru_both")
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(normal(1, 15, 5), "r"))
    with pytest.raises(burnish.InputError, match=r'"r" is \[1,15,5\], not \[2,15,5\]'):
        build(model, "cpu")


class Tagger(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = getattr(torch.nn, kind)(6, 8, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(16, 3)

    def forward(self, *inputs):
        return self.head(self.layers(inputs[0])[0])


@pytest.mark.parametrize(
    ("kind", "exporter"),
    [("LSTM", "script"), ("GRU", "script"), ("RNN", "script"), ("LSTM", "dynamo")],
)
def test_pytorch_exports(kind, exporter, device, tmp_path):
    torch.manual_seed(0)
    module = Tagger(kind)
    axes = {0: "batch", 1: "steps"} if exporter == "script" else None
    path = export(module, {"x": normal(2, 6, 6)}, tmp_path / "model.onnx", exporter, axes)
    engine = build(path, device)
    for x in [normal(2, 6, 6), normal(3, 11, 6)][: 2 if axes else 1]:
        expected = module(torch.from_numpy(x)).detach().numpy()
        assert_matches(engine.run({"x": x}), {"output": expected})
