"""What ONNX's node tests leave out: older opsets, and one engine over many sizes."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import burnish

SIZES = [(1, 5), (2, 6), (3, 7), (2, 12)]

# Each body computes y from x, which is float[n, 4, w].
BODIES = {
    "softmax_flattens": (11, "y = Softmax<axis=1>(x)"),
    "log_softmax_flattens": (11, "y = LogSoftmax(x)"),
    "clip_attributes": (7, "y = Clip<min=-0.5, max=0.25>(x)"),
    "slice_attributes": (9, "y = Slice<starts=[1, -3], ends=[1000, -1], axes=[0, 2]>(x)"),
    "pad_attributes": (10, "y = Pad<pads=[0, 1, 2, 0, 0, 1], value=1.5>(x)"),
    "reflect": (10, 'y = Pad<pads=[0, 0, 2, 0, 0, 3], mode="reflect">(x)'),
    "split_attribute": (11, "a, b = Split<axis=1, split=[1, 3]>(x) y = Mul(a, b)"),
    "axes_attributes": (
        11,
        "a = Unsqueeze<axes=[-1, 0]>(x) b = ReduceSum<axes=[2]>(a) y = Squeeze<axes=[2]>(b)",
    ),
    "same_padding": (
        11,
        'y = MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER">(x)',
    ),
    "pool_rounds_up": (
        19,
        "y = AveragePool<kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1,"
        " count_include_pad=1>(x)",
    ),
    "slice_backwards": (
        13,
        "a = Constant<value_ints=[-2]>() b = Constant<value_ints=[-9]>()"
        " c = Constant<value_ints=[2]>() y = Slice(x, a, b, c, a)",
    ),
    "slice_to_half": (
        15,
        "w = Shape<start=2>(x) two = Constant<value_ints=[2]>() half = Div(w, two)"
        " y = Slice(x, half, w, two)",
    ),
    "reshape_from_shape": (
        15,
        "w = Shape<start=2>(x) rest = Constant<value_ints=[-1, 2]>() s = Concat<axis=0>(w, rest)"
        " y = Reshape(x, s)",
    ),
    "group_norm_per_group": (
        18,
        "s = Constant<value_floats=[2.0, 3.0]>() y = GroupNormalization<num_groups=2>(x, s, s)",
    ),
}


def parse(opset, signature, body):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")


@pytest.mark.parametrize("name", BODIES)
def test_matches_onnx_runtime_at_every_size(name, device):
    opset, body = BODIES[name]
    model = parse(opset, "(float[n, 4, w] x) => (float[] y)", body)
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    engine = burnish.build(model, device=device, optimization_level=0)
    for n, w in SIZES:
        x = np.random.default_rng(w).standard_normal((n, 4, w), np.float32)
        expected = reference.run(None, {"x": x})[0]
        np.testing.assert_allclose(engine.run({"x": x})["y"], expected, 1e-5, 1e-6, strict=True)


def test_a_table_sliced_to_the_input_limits_its_length():
    model = parse(
        15,
        "(float[n] x) => (float[n] y)",
        "table = Constant<value_floats=[1.0, 2.0, 3.0]>() zero = Constant<value_ints=[0]>()"
        " n = Shape(x) part = Slice(table, zero, n) y = Add(x, part)",
    )
    engine = burnish.build(model, device="cpu")
    assert engine.run({"x": np.ones(2, np.float32)})["y"].tolist() == [2, 3]
    with pytest.raises(burnish.InputError, match="n <= 3"):
        engine.run({"x": np.ones(4, np.float32)})


def test_a_model_without_the_standard_domain_is_unsupported_not_damaged():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["ai.onnx.ml": 1]>'
        "g (float[3] x) => (float[3] y) { y = ai.onnx.ml.Binarizer(x) }"
    )
    with pytest.raises(burnish.UnsupportedError, match="Binarizer"):
        burnish.build(model, device="cpu")
