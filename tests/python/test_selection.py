"""Scatters, running totals and selections, where ONNX's own cases leave gaps."""

import logging
import subprocess

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import burnish
from command_line import COMMAND
from graphs import normal, reference


def model(text, opset=18, **weights):
    result = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    for name, value in weights.items():
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return result


def build(source, device, **options):
    return burnish.build(source, device=device, optimization_level=0, **options)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def assert_same(actual, expected, tolerance=1e-5):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def onnx_reference(source, inputs):
    evaluator = ReferenceEvaluator(source)
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def check(source, device, batches, oracle=reference):
    engine = build(source, device)
    for inputs in batches:
        outputs = engine.run(inputs)
        for name, value in oracle(source, inputs).items():
            assert_same(outputs[name], value)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatters_with_repeated_and_negative_indices(device, reduction):
    source = model(
        f"""(float[a,b,3] x, int64[a,m,2] i, float[a,m,2] u, int64[m,2] j, float[m,3] v)
            => (float[a,b,3] y, float[a,b,3] z) {{
            y = ScatterElements<axis = -2, reduction = "{reduction}">(x, i, u)
            z = ScatterND<reduction = "{reduction}">(x, j, v)
        }}"""
    )
    batches = [
        {
            "x": normal(a, b, 3),
            "i": integers(-b, b, a, m, 2),
            "u": normal(a, m, 2),
            "j": integers(-a, a, m, 2),
            "v": normal(m, 3),
        }
        for a, b, m in [(2, 5, 9), (1, 1, 1), (3, 4, 0)]
    ]
    check(source, device, batches, onnx_reference)


def test_an_integer_mean_does_not_overflow(device):
    source = model(
        """(int64[3] x, int64[4] i, int64[4] u) => (int64[3] y) {
            y = ScatterElements<reduction = "mean">(x, i, u)
        }""",
        opset=29,
    )
    top = 2**63 - 1
    inputs = {"x": [top, -top - 1, -7], "i": [0, 1, 0, 1], "u": [top, -top - 1, top - 1, 3]}
    y = build(source, device).run({name: np.array(x) for name, x in inputs.items()})["y"]
    assert y.tolist() == [top - 1, (2 * (-top - 1) + 3) // 3, -7]


@pytest.mark.parametrize("flags", ["exclusive = 1", "reverse = 1", "exclusive = 1, reverse = 1"])
def test_running_sums_with_a_run_time_axis(device, flags):
    source = model(
        f"(int64[a,b] x, int32 axis) => (int64[a,b] y) {{ y = CumSum<{flags}>(x, axis) }}"
    )
    batches = [
        {"x": integers(-(2**55), 2**55, *shape), "axis": np.array(axis, np.int32)}
        for shape, axis in [((3, 50), -1), ((3, 50), 0), ((1, 1), 1), ((2, 0), 1)]
    ]
    check(source, device, batches)
    with pytest.raises(burnish.InputError):
        build(source, device).run({**batches[0], "axis": np.array(2, np.int32)})


def test_log_cum_sum_exp_keeps_small_prefixes(device):
    source = model("(float[2,n] x) => (float[2,n] y) { y = LogCumSumExp<axis = 1>(x) }", opset=29)
    engine = build(source, device, shapes={"x": ((2, 1), (2, 9), (2, 40))})
    for n in (1, 9, 40):
        x = normal(2, n) + np.arange(n, dtype=np.float32) * np.float32([[300], [0]])
        assert_same(engine.run({"x": x})["y"], np.logaddexp.accumulate(x, axis=1))


def test_col2im_with_overlaps_and_gaps(device):
    source = model(
        """(float[n,12,l] x, int64[2] image) => (float[n,2,h,w] y) {
            y = Col2Im<strides = [2, 3], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, image, block)
        }""",
        block=[3, 2],
    )
    batches = [
        {"x": normal(2, 12, blocks), "image": np.array(image)}
        for image, blocks in [((7, 9), 12), ((4, 4), 3)]
    ]
    check(source, device, batches)


@pytest.mark.parametrize(("opset", "call"), [(9, "<axis = 0, k = 2>(x)"), (10, "<axis = 0>(x, k)")])
def test_top_k_in_older_opsets(device, opset, call):
    source = model(
        f"(float[n,3] x) => (float[2,3] y, int64[2,3] i) {{ y, i = TopK{call} }}", opset, k=[2]
    )
    check(source, device, [{"x": normal(n, 3).round()} for n in (2, 30)])
    with pytest.raises(burnish.InputError, match="2 <= n"):
        build(source, device).run({"x": normal(1, 3)})


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis = 0"])
def test_unique(device, ordered, axis):
    source = model(
        f"""(int64[n,3] x) => (int64[] y, int64[k] first, int64[m] inverse, int64[k] counts) {{
            y, first, inverse, counts = Unique<sorted = {ordered}{axis}>(x)
        }}"""
    )
    check(
        source, device, [{"x": integers(-1, 2, n, 3) + 2**60} for n in (40, 1, 0)], onnx_reference
    )


def test_unique_joins_nans_and_zeros(device):
    source = model("(float[6] x) => (float[k] y) { y = Unique(x) }")
    x = np.float32([np.nan, 0.0, 1, -0.0, np.nan, -np.inf])
    assert_same(build(source, device).run({"x": x})["y"], np.unique(x))


def test_non_zero_and_compress_of_nothing(device):
    source = model(
        """(float[a,b] x, bool[c] keep) => (int64[2,k] at, float[a,m] y) {
            at = NonZero(x)
            y = Compress<axis = 1>(x, keep)
        }"""
    )
    batches = [
        {"x": np.float32([[0, np.nan, 2], [-0.0, 0, -1]]), "keep": np.array([False, True])},
        {"x": np.zeros((2, 3), np.float32), "keep": np.zeros(3, bool)},
        {"x": np.zeros((2, 0), np.float32), "keep": np.zeros(0, bool)},
    ]
    check(source, device, batches)


def detections(batch, classes, n):
    return {"boxes": np.abs(normal(batch, n, 4)), "scores": normal(batch, classes, n).round(1)}


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(device, centered):
    source = model(
        f"""(float[b,n,4] boxes, float[b,c,n] scores) => (int64[k,3] some, int64[m,3] all) {{
            some = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, few, iou, least)
            all = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, any, iou)
        }}""",
        few=[20],
        any=[2**63 - 1],
        iou=np.float32([0.4]),
        least=np.float32([0.3]),
    )
    check(
        source,
        device,
        [detections(2, 3, 900), detections(0, 2, 3), detections(1, 1, 1), detections(1, 2, 0)],
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ScatterElements(x, far, x)", "the index 3 is out of range"),
        ("y = ScatterElements(x, two, x)", r"updates must have the shape \[1\]"),
        ('y = ScatterElements<reduction = "xor">(x, near, x)', "is not a reduction"),
        ("y, i = TopK(x, four)", "K is 4, but the axis has 3"),
        ("y, i = TopK(x, near)", "K must be one number"),
        ("y = CumSum(x, two)", "axis 2 is out of range"),
        ("y = Compress(x, x)", "vector of booleans"),
    ],
)
def test_bad_nodes(body, message):
    constants = {"far": [0, 3, 1], "near": [0, 2, 1], "two": [2], "four": [4]}
    with pytest.raises(burnish.InputError, match=message):
        build(model(f"(float[3] x) => (float[] y) {{ {body} }}", **constants), "cpu")


FILTERED = """(float[n] x, float[n,4] rows) => (float[] y) {{
    wanted = Greater(x, half)
    at = NonZero(wanted)
    list = Squeeze(at, zero)
    picked = Gather(rows, list)
    {}
}}"""
SUPPRESSED = """
    kept = Compress(x, wanted)
    boxes = Unsqueeze(picked, zero)
    scores = Unsqueeze(kept, front)
    triples = NonMaxSuppression(boxes, scores, three, half)
    column = Gather<axis = 1>(triples, last)
    y = Gather(picked, column)"""
# The nodes after `picked`, and whether they can do without its true size.
PADDED = {
    "elementwise": ("y = Exp(picked)", True),
    "transposed": ("y = Transpose(picked)", True),
    "flattened": ("y = Reshape(picked, minus)", True),
    "leading": ("y = Slice(picked, zero, three, zero)", True),
    "reversed": ("y = Slice(picked, minus, start, zero, minus)", True),
    "layers": ("p = MatMul(picked, w)\n y = Softmax(p)", True),
    "summed": ("s = ReduceSum(picked, zero)\n y = Sub(picked, s)", True),
    "counted": ("s = Size(picked)\n f = Cast<to = 1>(s)\n y = Mul(picked, f)", True),
    "sorted": ("k = Shape(list)\n y, i = TopK<axis = 0, largest = 0>(picked, k)", True),
    "appended": ("y = Concat<axis = 0>(w, picked)", True),
    "square": ("t = Transpose(picked)\n y = MatMul(picked, t)", True),
    "suppressed": (SUPPRESSED, True),
    "thresholded": (SUPPRESSED.replace("three, half", "three, half, half"), True),
    "softmax": ("y = Softmax<axis = 0>(picked)", False),
    "interleaved": ("t = Transpose(picked)\n y = Reshape(t, minus)", False),
    "prepended": ("y = Concat<axis = 0>(picked, w)", False),
}


def filtered(body):
    lists = {"zero": [0], "three": [3], "minus": [-1], "start": [-(2**63)], "front": [0, 1]}
    return model(FILTERED.format(body), half=np.float32(0.5), last=-1, w=normal(4, 4), **lists)


def assert_padded(outputs, name, expected):
    counts = outputs[f"{name}_count"].tolist()
    assert counts
    assert set(counts) <= set(expected.shape)
    ends = [(0, a - b) for a, b in zip(outputs[name].shape, expected.shape, strict=True)]
    assert_same(outputs[name], np.pad(expected, ends))


@pytest.mark.parametrize("case", PADDED)
def test_padded_outputs(device, case, caplog):
    body, without_sync = PADDED[case]
    with caplog.at_level(logging.WARNING):
        engine = build(filtered(body), device, padded_outputs=["y"])
    assert ("still reads" not in caplog.text) == without_sync
    shapes = set()
    for shift in (0, 9, -9):
        inputs = {"x": normal(20) + shift, "rows": normal(20, 4)}
        outputs = engine.run(inputs)
        shapes.add(outputs["y"].shape)
        assert_padded(outputs, "y", reference(filtered(body), inputs)["y"])
    assert len(shapes) == 1


def test_padded_detections(device, caplog):
    source = model(
        """(float[2,1500,4] boxes, float[2,3,1500] scores, float least) => (int64[k,3] y) {
            y = NonMaxSuppression(boxes, scores, most, iou, least)
        }""",
        most=[400],
        iou=np.float32([0.6]),
    )
    with caplog.at_level(logging.WARNING):
        padded = build(source, device, padded_outputs=["y"])
    assert not caplog.text
    plain = build(source, device)
    for least in (-9, 0.8, 2.5, 9):
        inputs = {**detections(2, 3, 1500), "least": np.array(least, np.float32)}
        inputs["scores"][0, 0, :300] = np.nan
        expected = reference(source, inputs)["y"]
        assert_same(plain.run(inputs)["y"], expected)
        outputs = padded.run(inputs)
        assert outputs["y"].shape == (2400, 3)
        assert_padded(outputs, "y", expected)


def test_a_padded_top_k_through_the_command(tmp_path):
    source = model(
        "(float[2,6] x, int64[1] k) => (float[2,m] y, int64[2,m] i) { y, i = TopK(x, k) }"
    )
    paths = [tmp_path / "model.onnx", tmp_path / "model.engine"]
    paths[0].write_bytes(source.SerializeToString())
    flags = ["--device", "cpu", "--pad-output", "i", "--pad-output", "y"]
    subprocess.run([COMMAND, "build", paths[0], "-o", paths[1], *flags], check=True)
    engine = burnish.load(paths[1], device="cpu")
    inputs = {"x": normal(2, 6), "k": np.array([4])}
    outputs = engine.run(inputs)
    assert list(outputs) == ["y", "i", "y_count", "i_count"]
    for name, value in reference(source, inputs).items():
        assert outputs[name].shape == (2, 6)
        assert_padded(outputs, name, value)
    assert engine.run({**inputs, "k": np.array([9])})["y_count"].tolist() == [6]


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("y = Exp(picked)", "z", 'the outputs are "y"'),
        ("y = Exp(rows)", "y", "does not depend on data"),
        ("s = ReduceSum<keepdims = 0>(list)\n y = Range(last, s, s)", "y", "has no bound"),
    ],
)
def test_outputs_that_cannot_be_padded(body, name, message):
    with pytest.raises(burnish.InputError, match=message):
        build(filtered(body), "cpu", padded_outputs=name)
