"""Every element type through casts, files and arrays, against NumPy and ml_dtypes."""

import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import burnish
from command_line import COMMAND
from single_nodes import code_of, model_of, run_node

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL_FLOATS = ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
SMALL_INTEGERS = ["int4", "uint4", "int2", "uint2"]
NARROW = [*FLOAT8, "float8_e8m0fnu", *SMALL_FLOATS, *SMALL_INTEGERS]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(name):
    dtype = getattr(ml_dtypes, name)
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


def around_every_half():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[~np.isnan(x)]
    return np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)])


def assert_same(actual, expected):
    """Equal in type and value, and in the sign of zero."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("name", NARROW)
def test_every_code_decodes(device, name):
    x = every_value(name)
    assert_same(run_node(device, "Cast", x, to=code_of(np.float32)), x.astype(np.float32))


@pytest.mark.parametrize("name", FLOAT8 + SMALL_FLOATS + SMALL_INTEGERS)
def test_casts_round_as_ml_dtypes_does(device, name):
    x, dtype = around_every_half(), getattr(ml_dtypes, name)
    assert_same(run_node(device, "Cast", x, to=code_of(dtype), saturate=0), x.astype(dtype))
    if name in FLOAT8:
        x[0] = np.nan
        expected = numpy_helper.saturate_cast(x, dtype)
        assert_same(run_node(device, "Cast", x, to=code_of(dtype)), expected)


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two_round_and_saturate(device, mode):
    to = code_of(ml_dtypes.float8_e8m0fnu)
    x = np.float32([2**-127, 1.5 * 2**-127, 0.7, 0.75, 1, 1.0000001, 1.4999999, 3, 2**127])
    expected = numpy_helper.to_float8e8m0(x, True, mode).view(np.uint8).tolist()
    x = np.append(x, np.float32([0, 2**-130, 3e38, np.inf, np.nan]))
    for saturate, ends in ((1, [0, 0, 254, 254, 255]), (0, [255] * 5)):
        y = run_node(device, "Cast", x, to=to, round_mode=mode, saturate=saturate)
        assert y.view(np.uint8).tolist() == expected + ends


def test_a_double_is_rounded_once(device):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 2**-25 + 2**-70, 65520 - 1e-9])
    assert_same(run_node(device, "Cast", x, to=code_of(np.float16)), x.astype(np.float16))


def test_integers_wrap_into_the_small_ones(device):
    x = np.arange(-20, 20)
    assert_same(run_node(device, "Cast", x, to=code_of(ml_dtypes.int4)), x.astype(ml_dtypes.int4))


@pytest.mark.parametrize("raw", [True, False])
def test_packed_weights_are_read_moved_and_saved(device, raw, tmp_path):
    weights = {name: np.resize(every_value(name)[1:], (5, 7)) for name in NARROW}
    nodes = [helper.make_node("Gather", [name, "rows"], [f"{name}_rows"]) for name in NARROW]
    feeds = {"rows": np.array([4, 0, 2])}
    model = model_of(nodes, feeds)
    for name, value in weights.items():
        tensor = numpy_helper.from_array(value, name)
        if not raw:
            tensor.int32_data.extend(value.tobytes() if "float6" in name else tensor.raw_data)
            tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    burnish.build(model, device=device, optimization_level=0).save(tmp_path / "narrow.engine")
    outputs = burnish.load(tmp_path / "narrow.engine", device=device).run(feeds)
    for name, value in weights.items():
        assert_same(outputs[f"{name}_rows"], value[feeds["rows"]])


def test_a_truncated_packed_weight_is_refused():
    model = model_of([helper.make_node("Identity", ["w"], ["y"])], {})
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(7, ml_dtypes.int4), "w"))
    model.graph.initializer[0].raw_data = bytes(3)
    with pytest.raises(burnish.InputError, match="holds 3 bytes, but int4 7 needs 4"):
        burnish.build(model, device="cpu")


def test_narrow_tensors_are_moved_and_selected(device):
    x = every_value("float8_e4m3fn")[:120].reshape(10, 12)
    feeds = {"x": x, "keep": np.arange(12) % 3 == 0}
    nodes = [
        helper.make_node("Where", ["keep", "x", "one"], ["kept"]),
        helper.make_node("Concat", ["kept", "x"], ["both"], axis=1),
        helper.make_node("Pad", ["both", "pads"], ["padded"]),
        helper.make_node("Transpose", ["padded"], ["y"]),
    ]
    one = np.array(1, x.dtype)
    model = model_of(nodes, feeds, one=one, pads=np.array([1, 0, 0, 2]))
    y = burnish.build(model, device=device).run(feeds)["y"]
    assert_same(y, np.pad(np.hstack([np.where(feeds["keep"], x, one), x]), [(1, 0), (0, 2)]).T)


def test_arithmetic_in_a_narrow_type_is_refused():
    x = every_value("float8_e5m2")
    with pytest.raises(burnish.InputError, match=r"cannot compute in float8_e5m2.*cast"):
        run_node("cpu", "Add", x, x)


def test_torch_and_dlpack_carry_8_bit_floats(device):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-3, 3, 9).to(torch.float8_e4m3fn)
    node = helper.make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT8E5M2)
    engine = burnish.build(
        model_of([node], {"x": np.zeros(9, ml_dtypes.float8_e4m3fn)}), device=device
    )

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    expected = x.to(torch.float8_e5m2).float()
    for y in (engine.run({"x": x})["y"], torch.from_dlpack(engine.run({"x": Foreign()})["y"])):
        assert y.dtype == torch.float8_e5m2
        assert torch.equal(y.cpu().float(), expected)


def test_the_command_writes_narrow_outputs_in_numpy_types(tmp_path):
    x = every_value("int4")
    nodes = [
        helper.make_node("Identity", ["x"], ["same"]),
        helper.make_node("Cast", ["x"], ["real"], to=onnx.TensorProto.FLOAT8E4M3FN),
    ]
    onnx.save(model_of(nodes, {"x": x}), tmp_path / "m.onnx")
    onnx.save_tensor(numpy_helper.from_array(x), tmp_path / "x.pb")
    line = "run m.onnx --device cpu --input x=x.pb --output-dir out"
    subprocess.run([COMMAND, *line.split()], cwd=tmp_path, check=True, capture_output=True)
    assert_same(np.load(tmp_path / "out/same.npy"), x.astype(np.int8))
    assert_same(np.load(tmp_path / "out/real.npy"), x.astype(np.float32))


def test_bit_casts_keep_every_bit(device):
    x = np.array([0x7F800001, 0xFFC12345, 0x80000000, 1, 0x3F800000], np.uint32)
    assert run_node(device, "BitCast", x, to=code_of(np.float32)).tobytes() == x.tobytes()
    y = run_node(device, "BitCast", x.view(np.float32), to=code_of(np.int32))
    assert y.tobytes() == x.tobytes()
    with pytest.raises(burnish.InputError, match="uint8 has 8 bits, and int4 has 4"):
        run_node("cpu", "BitCast", x.astype(np.uint8), to=code_of(ml_dtypes.int4))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_integers_are_exact(device, dtype):
    a, b = np.random.default_rng(0).integers(1, 2**64, (2, 200), np.uint64).view(dtype)
    b[:100] >>= 40
    functions = {"Mul": np.multiply, "Mod": np.mod, "Max": np.maximum, "Less": np.less}
    nodes = [helper.make_node(op, ["a", "b"], [op]) for op in functions]
    nodes.append(helper.make_node("Cast", ["a"], ["real"], to=code_of(np.float32)))
    feeds = {"a": a, "b": b}
    outputs = burnish.build(model_of(nodes, feeds), device=device).run(feeds)
    for op, function in functions.items():
        np.testing.assert_array_equal(outputs[op], function(a, b), strict=True)
    assert_same(outputs["real"], a.astype(np.float32))


def test_shrink_takes_integers(device):
    x = np.array([-(2**60) - 1, -2, -1, 0, 1, 2, 2**60 + 1])
    y = run_node(device, "Shrink", x, lambd=1.5, bias=1.0)
    assert y.tolist() == [-(2**60), -1, 0, 0, 0, 1, 2**60]


def test_forms_from_before_opset_7(device):
    x = np.arange(-12, 12, dtype=np.float32).reshape(2, 3, 4)
    row = np.float32([1, -2, 3])
    for op, function in (("Sub", np.subtract), ("Greater", np.greater)):
        y = run_node(device, op, x, row, opset=6, broadcast=1, axis=1)
        assert_same(y, function(x, row[:, None]))
    assert_same(run_node(device, "PRelu", x, row, opset=6), np.where(x < 0, x * row[:, None], x))
    assert_same(run_node(device, "Cast", x, opset=5, to="INT32"), x.astype(np.int32))
    y = run_node(device, "Selu", np.float32([1, -100]), opset=5)
    np.testing.assert_allclose(y, [1.0507, -1.0507 * 1.6732], rtol=1e-6)
