"""Quantized and packed tensors, against ONNX Runtime and ONNX's reference evaluator."""

from itertools import starmap

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import burnish
from graphs import normal, reference
from one_node import MICROSOFT, Stored, build, one_node
from single_nodes import node_model, run_node

# Elements and bytes of a block.
GGUF = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def codes(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([1, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.asarray(np.abs(normal(*shape)) / 50 + np.float32(0.01))


def evaluate(model, feeds):
    names = [output.name for output in model.graph.output]
    return dict(zip(names, ReferenceEvaluator(model).run(None, feeds), strict=True))


def check(device, oracle, op, *arrays, precision=None, **options):
    model, feeds = node_model(op, *arrays, **options)
    engine = burnish.build(model, device=device, precision=precision, optimization_level=1)
    outputs = engine.run(feeds)
    for name, expected in oracle(model, feeds).items():
        assert outputs[name].dtype == expected.dtype
        np.testing.assert_array_equal(
            outputs[name].astype(np.float64), expected.astype(np.float64), strict=True
        )
    return engine


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (np.uint8, (), {"dynamic": (0, 1)}),
        (np.int16, (10,), {"axis": -2, "dynamic": (1,)}),
        (ml_dtypes.int4, (3, 3, 5), {"axis": 1, "block_size": 4, "dynamic": (0, 1)}),
        (ml_dtypes.uint2, (3, 10, 1), {"axis": 2, "block_size": 1024}),
        (np.int8, (3, 2, 5), {"axis": 1, "block_size": 5, "constants": 2}),
    ],
)
def test_each_granularity(device, dtype, shape, options):
    scale, zero = scales(*shape), codes(dtype, *shape)
    check(device, evaluate, "QuantizeLinear", normal(3, 10, 5) / 4, scale, zero, **options)
    check(device, evaluate, "DequantizeLinear", codes(dtype, 3, 10, 5), scale, zero, **options)


def test_ties_round_to_even_before_the_zero_point_is_added(device):
    x = np.float32([-np.inf, -1e20, -0.75, -0.25, 0.25, 0.75, 1.25, 1e20, np.inf])
    check(device, reference, "QuantizeLinear", x, np.float32(0.5), np.uint8(7), opset=10)


def test_a_half_precision_scale_divides_in_half_precision(device):
    x = (normal(500) * 40).astype(np.float16)
    check(device, evaluate, "QuantizeLinear", x, np.float16(0.037), np.int16(0))


@pytest.mark.parametrize("x", [normal(7, 33), -np.abs(normal(5)), np.zeros((2, 3), np.float32)])
def test_dynamic_quantization(device, x):
    options = {"opset": 11, "dynamic": (0,), "outputs": ("y", "scale", "zero")}
    check(device, reference, "DynamicQuantizeLinear", x, **options)


@pytest.mark.parametrize("precision", [None, "tf32", "fp16"])
def test_long_integer_products_are_exact(device, precision):
    # Sums of such large products pass 2^24 within 260 terms.
    a, b = codes(np.uint8, 2, 5, 1100) | 0xF0, codes(np.uint8, 1100, 9) | 0xF0
    options = {"opset": 10, "dynamic": (1,), "constants": 1, "precision": precision}
    engine = check(device, evaluate, "MatMulInteger", a, b, **options)
    assert "matmul" in {layer.kind for layer in engine.layers()}


@pytest.mark.parametrize("dynamic", [(), (1,)])
def test_zero_points_for_rows_and_columns(device, dynamic):
    a, b = codes(np.int8, 6, 300), codes(np.uint8, 300, 6)
    rows, columns = codes(np.int8, 6), codes(np.uint8, 6)
    y = run_node(device, "MatMulInteger", a, b, rows, columns, dynamic=dynamic)
    expected = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    np.testing.assert_array_equal(y, expected, strict=True)


def test_quantized_matmul(device):
    a = (codes(np.uint8, 2, 7, 40), scales(), np.uint8(121))
    b = (codes(np.uint8, 40, 9), scales(9), codes(np.uint8, 9))
    check(device, reference, "QLinearMatMul", *a, *b, np.float32(0.9), np.uint8(77), opset=10)


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 40, 7, 6), (6, 40, 3, 3), {"pads": [1, 0, 2, 1], "dynamic": (0, 2, 3)}),
        ((2, 6, 9, 8), (6, 1, 3, 3), {"group": 6, "strides": [2, 1], "auto_pad": "SAME_UPPER"}),
        ((2, 6, 15), (4, 3, 3), {"group": 2, "dilations": [2], "pads": [2, 2]}),
    ],
)
def test_quantized_convolutions(device, image, kernel, options):
    x, w, filters = codes(np.uint8, *image), codes(np.uint8, *kernel), kernel[0]
    zero = np.uint8(101)
    check(device, reference, "ConvInteger", x, w, zero, np.uint8(3), opset=10, **options)
    weight = (w, scales(filters), np.full(filters, 128, np.uint8))
    rest = (np.float32(0.7), np.uint8(99), codes(np.int16, filters).astype(np.int32))
    arrays = (x, scales(), zero, *weight, *rest)
    check(device, reference, "QLinearConv", *arrays, opset=10, constants=8, **options)


def test_a_convolution_of_constants_folds(device):
    x, w = codes(np.uint8, 1, 2, 4, 4), codes(np.uint8, 3, 2, 2, 2)
    check(device, reference, "ConvInteger", x, w, np.uint8(9), opset=10, constants=3)


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize(
    "grouping", [{"bits": 1}, {"bits": 7}, {"bits": 8}, {"radix": 5, "group_size": 27}]
)
def test_packing_and_unpacking(device, word, grouping):
    x = (np.arange(183) * 37 % (grouping.get("radix") or 2 ** grouping["bits"])).astype(np.uint8)
    x = x.reshape(61, 3)
    engine = check(device, evaluate, "Pack", x, axis=0, output_type=word, dynamic=(0,), **grouping)
    for count in (61, 1):
        packed = engine.run({"x0": x[:count]})["y"]
        y = run_node(device, "Unpack", packed, np.int64(count), axis=0, **grouping)
        np.testing.assert_array_equal(y, x[:count], strict=True)


@pytest.mark.parametrize("name", GGUF)
def test_block_formats(device, name):
    elements, size = GGUF[name]
    x = codes(np.uint8, 6 * size) & np.resize(np.uint8([0xFF, 0xFB]), 6 * size)  # Finite scales.
    options = {"format": f"gguf:{name}", "shape": [3, 2 * elements]}
    if name == "nvfp4":
        x[:4] = [0, 127, 255, 5]
    check(device, evaluate, "DequantizePacked", x, **options)


@pytest.mark.parametrize(
    ("op", "arrays", "options", "message"),
    [
        ("QuantizeLinear", (normal(2, 3), scales(4)), {}, r"shape \[4\], but \[2,3\] needs \[3\]"),
        ("QuantizeLinear", (normal(2, 8), scales(2, 2)), {}, "a block_size and a scale"),
        ("QuantizeLinear", (normal(2, 8), scales(2, 3)), {"block_size": 4}, r"needs \[2,2\]"),
        ("DequantizeLinear", (codes(np.int8, 3), scales(), np.uint8(0)), {}, "give them one type"),
        ("Pack", (codes(np.uint8, 3),), {"radix": 200, "group_size": 9}, "more than 63 bits"),
        ("Pack", (codes(np.uint8, 3),), {}, "either bits, or both"),
        ("Unpack", (codes(np.uint8, 3), np.int64(99)), {"bits": 4}, "3"),
        (
            "DequantizePacked",
            (codes(np.uint8, 17),),
            {"format": "gguf:q4_0", "shape": [32]},
            "takes 18 bytes",
        ),
        (
            "DequantizePacked",
            (codes(np.uint8, 50),),
            {"format": "gguf:iq1_s", "shape": [256]},
            "requantize to one of",
        ),
    ],
)
def test_bad_nodes_are_explained(op, arrays, options, message):
    with pytest.raises(burnish.Error, match=message):
        run_node("cpu", op, *arrays, **options)


def quantizer_cases(dtype):
    """The operators of ONNX Runtime's QOperator format: name, inputs and attributes."""
    random = np.random.default_rng(0)
    low = np.iinfo(dtype).min

    def scaled(scale, zero):
        return [Stored(scale, np.float32), Stored(np.add(zero, low), dtype)]

    def tensor(*shape, scale=0.031, zero=120):
        # Seven bits keep ONNX Runtime's products from saturating on processors without VNNI.
        return [(random.integers(64, 192, shape) + low).astype(dtype), *scaled(scale, zero)]

    x, other, y = tensor(2, 4, 6, 5), tensor(4, 1, 5, scale=0.017, zero=99), scaled(0.023, 110)
    yield "QLinearAdd", x + other + y, {}
    yield "QLinearMul", x + other + y, {}
    yield "QLinearSigmoid", x + scaled(1 / 256, 0), {}
    yield "QLinearLeakyRelu", x + y, {"alpha": 0.2}
    yield "QLinearConcat", y + x + tensor(2, 3, 6, 5, scale=0.05), {"axis": 1}
    yield "QLinearWhere", [x[0] % 2 == 0, *x, *other, *y], {}
    for last, counted in [(0, 0), (0, 1), (1, 0)]:
        yield "QLinearGlobalAveragePool", x + scaled(0.003, 110), {"channels_last": last}
        window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
        yield (
            "QLinearAveragePool",
            x + y,
            window | {"channels_last": last, "count_include_pad": counted},
        )
    for opset in [11, 13]:
        yield "QLinearSoftmax", x + scaled(1 / 256, 0), {"axis": 2, "opset": opset}
    bias = Stored(random.integers(-900, 900, 7), np.int32)
    columns = {"scale": np.linspace(0.002, 0.004, 7), "zero": np.arange(125, 132)}
    yield "QGemm", [*tensor(3, 9), *tensor(7, 9, **columns), bias, *y], {"transB": 1}
    yield "QGemm", [*tensor(9, 3), *tensor(9, 7, **columns), bias], {"transA": 1, "alpha": 0.5}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_of_the_onnx_runtime_quantizer(device, dtype):
    for op, inputs, attributes in quantizer_cases(dtype):
        model, feeds = one_node(op, inputs, domain=MICROSOFT, opset=17)
        model.graph.node[0].attribute.extend(starmap(helper.make_attribute, attributes.items()))
        actual, expected = build(model, device).run(feeds)["y0"], reference(model, feeds)["y0"]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), op
        # A value that lies nearly halfway between two steps may round either way.
        gaps = np.abs(actual.astype(np.float64) - expected)
        assert gaps.max() <= 1, (op, attributes)
        assert gaps.mean() < 0.03, (op, attributes)
