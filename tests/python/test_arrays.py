"""NumPy arrays, torch tensors and other DLPack arrays as inputs and outputs."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import burnish
from graphs import MLP, assert_matches, mlp_inputs, normal, parse, reference


class Foreign:
    """An array of a library that Burnish knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldForeign(Foreign):
    """The same, from before DLPack had versions."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


def on(device, inputs):
    return {name: torch.from_numpy(value).to(device) for name, value in inputs.items()}


def to_numpy(outputs):
    return {name: torch.from_dlpack(value).cpu().numpy() for name, value in outputs.items()}


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def at_byte_offset(x, offset):
    return np.frombuffer(bytes(offset) + x.tobytes(), x.dtype, offset=offset).reshape(x.shape)


def record_field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


NUMPY_FORMS = {
    "read-only": read_only,
    "column-major": np.asfortranarray,
    "every-other": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "off-by-one-byte": lambda x: at_byte_offset(x, 1),
    "off-by-one-element": lambda x: at_byte_offset(x, 4),
    "record-field": record_field,
}

TORCH_FORMS = {
    "column-major": lambda x: x.T.contiguous().T,
    "broadcast": lambda x: x[:1].expand_as(x),
    "off-by-one-element": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x),
    "requires-grad": lambda x: x.requires_grad_(),
    "lazily-negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("form", NUMPY_FORMS)
def test_takes_any_numpy_layout(mlp, form):
    inputs = {name: NUMPY_FORMS[form](x) for name, x in mlp_inputs().items()}
    dense = {name: np.array(x, np.float32, order="C") for name, x in inputs.items()}
    assert_matches(mlp.run(inputs), reference(MLP, dense))


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_takes_any_torch_layout(mlp, device, form):
    inputs = {name: TORCH_FORMS[form](x) for name, x in on(device, mlp_inputs()).items()}
    dense = {name: x.numpy(force=True).copy() for name, x in inputs.items()}
    assert_matches(to_numpy(mlp.run(inputs)), reference(MLP, dense))


def test_torch_outputs_are_new_tensors_beside_the_inputs(mlp, device):
    for place in sorted({"cpu", device}):
        results = [mlp.run(on(place, mlp_inputs(seed=seed))) for seed in range(4)]
        for seed, outputs in enumerate(results):
            assert all(value.device.type == place for value in outputs.values())
            assert_matches(to_numpy(outputs), reference(MLP, mlp_inputs(seed=seed)))


def test_inputs_may_come_from_several_libraries(mlp, device):
    inputs = mlp_inputs()
    outputs = mlp.run(on(device, inputs) | {"offset": inputs["offset"]})
    assert outputs["y"].device.type == device
    assert_matches(to_numpy(outputs), reference(MLP, inputs))


@pytest.mark.parametrize("library", [Foreign, OldForeign])
def test_dlpack_in_gives_dlpack_out(mlp, device, library):
    outputs = mlp.run({name: library(x) for name, x in on(device, mlp_inputs()).items()})
    y = outputs["y"]
    assert isinstance(y, burnish.Array)
    assert (y.dtype, y.shape, y.device) == ("float32", (5, 8), mlp.device)
    assert torch.from_dlpack(y).data_ptr() == y.address
    assert_matches(to_numpy(outputs), reference(MLP, mlp_inputs()))

    chained = mlp.run({"x": library(on(device, mlp_inputs())["x"]), "offset": y})
    expected = reference(MLP, mlp_inputs() | {"offset": to_numpy(outputs)["y"]})
    assert_matches(to_numpy(chained), expected)


def test_dlpack_outputs_outlive_their_engine():
    engine = burnish.build(MLP, device="cpu")
    outputs = engine.run({name: Foreign(read_only(x)) for name, x in mlp_inputs().items()})
    arrays = {name: np.from_dlpack(value) for name, value in outputs.items()}
    del engine, outputs
    gc.collect()
    assert_matches(arrays, reference(MLP, mlp_inputs()))


def test_bfloat16_passes_through_every_library(device):
    model = parse("(bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }")
    engine = burnish.build(model, device=device, optimization_level=0)
    x = torch.from_numpy(normal(37)).to(device, torch.bfloat16)
    assert torch.equal(engine.run({"x": x})["y"], x + x)
    assert torch.equal(torch.from_dlpack(engine.run({"x": Foreign(x)})["y"]), x + x)
    y = engine.run({"x": normal(37).astype(ml_dtypes.bfloat16)})["y"]
    assert y.dtype == ml_dtypes.bfloat16
    assert y.astype(np.float32).tolist() == (x + x).tolist()


def test_scalars_booleans_and_empty_tensors(device):
    model = parse("(int64[n] x, int64 limit) => (bool[n] y) { y = Less(x, limit) }")
    shapes = {"x": ((0,), (3,), (8,))}
    engine = burnish.build(model, device=device, shapes=shapes, optimization_level=0)
    limit = np.int64(2**60 + 1)
    for x in (2**60 + np.arange(3), np.arange(0)):
        assert engine.run({"x": x, "limit": limit})["y"].tolist() == (x < limit).tolist()
        y = engine.run(on(device, {"x": x, "limit": np.array(limit)}))["y"]
        assert (y.dtype, y.tolist()) == (torch.bool, (x < limit).tolist())


def test_a_context_writes_a_strided_tensor_and_nothing_around_it(mlp, device):
    whole = torch.full((5, 12), 7.0, device=device)
    context = mlp.create_context()
    for name, tensor in (on(device, mlp_inputs()) | {"y": whole[:, 1:9]}).items():
        context.bind(name, tensor)
    context.enqueue()
    outputs = {"y": whole[:, 1:9], "label": context.output("label")}
    assert_matches(to_numpy(outputs), reference(MLP, mlp_inputs()))
    assert (whole[:, [0, 9, 10, 11]] == 7).all()
