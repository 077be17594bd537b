"""Bad input gives a message that names the cause, and leaves nothing behind."""

import os

import numpy as np
import onnx
import pytest
import torch

import burnish
from bad_files import NOT_MODELS
from graphs import MLP, assert_matches, mlp_engine, mlp_inputs, normal, parse, reference


def message_of(call, *args, kind=burnish.InputError, **options):
    with pytest.raises(kind) as raised:
        call(*args, **options)
    assert isinstance(raised.value, burnish.Error)
    return str(raised.value)


@pytest.mark.parametrize("call", [burnish.build, burnish.load])
def test_a_missing_file(call, tmp_path):
    message = message_of(call, tmp_path / "absent", device="cpu")
    assert str(tmp_path / "absent") in message
    assert "No such file" in message


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_not_a_model(kind, tmp_path):
    content, cause = NOT_MODELS[kind]
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    name, _, explanation = message_of(burnish.build, path, device="cpu").partition(": ")
    assert name == str(path)
    assert cause in explanation


@pytest.mark.parametrize("kind", ["lfs-pointer", "pytorch-checkpoint", "tensorrt-plan"])
def test_a_file_that_is_not_an_engine(kind, tmp_path):
    content, cause = NOT_MODELS[kind]
    (tmp_path / "model.engine").write_bytes(content)
    assert cause in message_of(burnish.load, tmp_path / "model.engine", device="cpu")


def test_a_model_cut_at_any_length():
    whole = MLP.SerializeToString()
    for length in [*range(1, 300), *range(300, len(whole), 97), len(whole) - 1]:
        assert "truncated" in message_of(burnish.build, whole[:length], device="cpu")


def test_a_damaged_engine(tmp_path):
    path = tmp_path / "mlp.engine"
    mlp_engine("cpu").save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert "truncated" in message_of(burnish.load, path, device="cpu")

    weight = whole.index(MLP.graph.initializer[1].raw_data)
    path.write_bytes(whole[:weight] + b"\xff" * 4 + whole[weight + 4 :])
    assert "checksum" in message_of(burnish.load, path, device="cpu")


def test_missing_external_data(tmp_path):
    model = onnx.load_from_string(MLP.SerializeToString())
    onnx.save(model, tmp_path / "mlp.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin" in message_of(burnish.build, tmp_path / "mlp.onnx", device="cpu")


def test_every_unsupported_node_is_listed():
    model = parse("(float[2] x) => (float[2] z) { y = acme.Frob(x) z = acme.Twiddle(y) }")
    model.opset_import.add(domain="acme", version=1)
    message = message_of(burnish.build, model, device="cpu", kind=burnish.UnsupportedError)
    assert all(word in message for word in ("Frob", "/y", "Twiddle", "/z"))


WRONG_INPUTS = {
    "unknown-name": ({"pixels": normal(5, 32)}, ["pixels", "offset"]),
    "output-name": ({"y": normal(5, 8)}, ['"y"']),
    "missing": ({"offset": None}, ["offset"]),
    "type": ({"x": np.zeros((5, 32))}, ['"x"', "float64", "float32"]),
    "complex": ({"x": np.zeros((5, 32), np.complex64)}, ['"x"', "complex64"]),
    "strings": ({"x": np.array(["a"])}, ['"x"', "element type"]),
    "list": ({"x": [[0.0] * 32] * 5}, ['"x"', "list", "NumPy"]),
    "rank": ({"x": normal(32)}, ['"x"', "32"]),
    "size": ({"x": normal(5, 31)}, ['"x"', "5x31", "32"]),
    "disagreeing-sizes": ({"offset": normal(4, 8)}, ['"offset"', "4", "5"]),
    "no-data": ({"x": torch.empty(5, 32, device="meta")}, ['"x"', "meta"]),
}


@pytest.mark.parametrize("case", WRONG_INPUTS)
def test_a_wrong_input_is_named_and_does_no_harm(mlp, case):
    changes, words = WRONG_INPUTS[case]
    mlp.run(mlp_inputs())
    inputs = {name: x for name, x in (mlp_inputs() | changes).items() if x is not None}
    message = message_of(mlp.run, inputs)
    assert all(word in message for word in words), message
    assert_matches(mlp.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_misusing_a_context(mlp):
    context = mlp.create_context()
    assert '"x"' in message_of(context.enqueue)
    assert "enqueue" in message_of(context.output, "y")
    assert '"label"' in message_of(context.output, "z")
    assert '"z"' in message_of(context.bind, "z", normal(1))
    assert "writable" in message_of(context.bind, "y", np.broadcast_to(normal(8), (5, 8)))
    for name, array in (mlp_inputs() | {"y": normal(4, 8)}).items():
        context.bind(name, array)
    assert "4x8" in message_of(context.enqueue)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"precision": "fp12"}, "fp12"),
        ({"precision": 16}, "precision"),
        ({"layer_precisions": {"/head": "half-ish"}}, "half-ish"),
        ({"io_formats": {"z": "float16"}}, '"z"'),
        ({"io_formats": {"x": "float17"}}, "float17"),
        ({"shapes": {"z": (1, 32)}}, '"z"'),
        ({"shapes": {"x": (1, 31)}}, '"x"'),
        ({"shapes": {"x": ((8, 32), (4, 32), (2, 32))}}, '"x"'),
        ({"shapes": {"x": ((1, 32), (4, 32))}}, "(min, opt, max)"),
        ({"shapes": {"x": "1x32"}}, "such as"),
        ({"threads": -1}, "threads"),
        ({"optimization_level": 9}, "level"),
        ({"tune_streams": 0}, "1 to 32"),
        ({"tune_streams": 33}, "1 to 32"),
        ({"disabled_libraries": ["mkl"]}, "mkl"),
    ],
    ids=str,
)
def test_a_wrong_option(options, cause):
    assert cause in message_of(burnish.build, MLP, **{"device": "cpu"} | options)


def test_a_pytorch_module_is_not_a_model():
    assert "torch.onnx.export" in message_of(burnish.build, torch.nn.ReLU())


def test_a_gpu_that_is_not_there():
    gpus = len(burnish.available_devices()) - 1
    device = f"cuda:{gpus}" if gpus else "cuda"
    assert "GPU" in message_of(burnish.build, MLP, device=device, kind=burnish.Error)


def test_saving_to_a_missing_folder(tmp_path):
    path = tmp_path / "absent" / "mlp.engine"
    assert str(path) in message_of(mlp_engine("cpu").save, path)
    assert not os.listdir(tmp_path)
