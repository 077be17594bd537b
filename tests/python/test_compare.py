"""`burnish compare`."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from command_line import PREFIX, call, json_of
from graphs import CONV, MLP, normal, parse, reference
from quantizable import RESIDUAL, matrix, planted

pytestmark = pytest.mark.usefixtures("scratch")

LOOSELY = "--atol 2e-2 --rtol 2e-2"


def compare(model, flags, status=0, device="cpu"):
    onnx.save(model, "m.onnx")
    return json_of(f"compare m.onnx --device {device} -O 0 {flags}", status=status)


def assert_subgraph_shows_it(fault, flags):
    """ONNX Runtime is the judge here, and not the values that were saved with the subgraph."""
    subgraph = onnx.load("sub.onnx")
    onnx.checker.check_model(subgraph, full_check=True)
    nodes = [node.name for node in subgraph.graph.node if node.op_type != "Constant"]
    assert nodes == fault["subgraph"]
    again = json_of(f"compare sub.onnx --load-inputs sub.inputs.npz --onnxrt {flags}", status=1)
    assert again["fault"]["is_not_finite"] == fault["is_not_finite"]
    assert again["fault"]["node"] == fault["node"]
    call(fault["command"].removeprefix("burnish"), 1)
    call("compare sub.onnx --load-inputs sub.inputs.npz --onnxrt --atol 1e-2 --rtol 1e-3")


@pytest.mark.parametrize("against", ["", "--onnxrt"])
def test_an_overflow_is_traced_to_its_node(device, against):
    flags = f"--precision fp16 {LOOSELY}"
    inputs = "--input-shapes x:[16,64] --val-range [-3,3]"
    result = compare(planted(), f"{flags} {inputs} {against} --save-subgraph sub.onnx", 1, device)
    fault = result["fault"]
    assert (fault["is_not_finite"], fault["node"], fault["op"]) == (True, "/huge", "MatMul")
    assert fault["layer"].startswith("/huge")
    assert fault["subgraph"] == ["/huge", "/d"]
    assert "--layer-precision '/huge=fp32'" in result["notes"][0]
    assert_subgraph_shows_it(fault, f"--device {device} {flags}")
    compare(planted(), f"{flags} {inputs} --layer-precision /huge=fp32", 0, device)


def cancelling():
    """The second layer's bias is so large that FP16 loses the digits that the third needs."""
    return parse(
        """(float[8,64] x) => (float[8,64] y) {
            first = MatMul(x, w1)
            a = Tanh(first)
            lifted = Gemm(a, w2, offset)
            centred = LayerNormalization(lifted, ones)
            b = Tanh(centred)
            fourth = MatMul(b, w3)
            c = Relu(fourth)
            y = MatMul(c, w4)
        }""",
        **{f"w{number}": matrix(number) for number in range(1, 5)},
        offset=np.full(64, 1500, np.float32),
        ones=np.ones(64, np.float32),
    )


def test_a_finite_error_is_traced_to_its_layer(device):
    flags = f"--precision fp16 {LOOSELY}"
    fault = compare(cancelling(), f"{flags} --save-subgraph sub.onnx", 1, device)["fault"]
    assert (fault["is_not_finite"], fault["node"]) == (False, "/centred")
    assert fault["layer"].startswith("/centred")
    assert fault["subgraph"] == ["/lifted", "/centred"]
    assert_subgraph_shows_it(fault, f"--device {device} {flags}")


def test_usual_rounding_does_not_hide_the_layer_at_fault():
    assert compare(cancelling(), "--precision fp16", 1)["fault"]["node"] == "/centred"


def test_saved_results_show_the_one_node_of_a_fused_layer_that_changed(device):
    compare(RESIDUAL, "--all-tensors --iterations 2 --save-outputs old.npz")
    changed = onnx.ModelProto.FromString(RESIDUAL.SerializeToString())
    next(node for node in changed.graph.node if node.name == "/summed").op_type = "Sub"
    flags = "--load-outputs old.npz --atol 1e-3"
    assert len(compare(RESIDUAL, flags, 0, device)["tensors"]) == 2
    fault = compare(changed, f"{flags} --save-subgraph sub.onnx", 1, device)["fault"]
    assert (fault["layer"], fault["tensor"]) == ("/again + /summed + /d", "d")
    assert (fault["node"], fault["subgraph"]) == ("/summed", ["/summed"])
    call(fault["command"].removeprefix("burnish"), 1)


ATTENTION = parse(
    """(float[2,24,64] x) => (float[2,24,64] y) {
        normed = LayerNormalization(x, ones)
        q = MatMul(normed, wq)  k = MatMul(normed, wk)  v = MatMul(normed, wv)
        q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
        qt = Transpose<perm = [0, 2, 1, 3]>(q4)
        kt = Transpose<perm = [0, 2, 3, 1]>(k4)
        vt = Transpose<perm = [0, 2, 1, 3]>(v4)
        scores = MatMul(qt, kt)
        shares = Softmax(scores)
        mixed = MatMul(shares, vt)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        size = Shape(x)
        flat = Reshape(back, size)
        out = MatMul(flat, wo)
        y = Add(out, x)
    }""",
    **{f"w{name}": matrix(seed) / 2 for seed, name in enumerate("qkvo")},
    ones=np.ones(64, np.float32),
    heads=np.array([2, 24, 2, 32]),
)


@pytest.mark.parametrize(
    ("model", "stored", "inside"),
    [(RESIDUAL, {"a", "c", "left", "both"}, "summed"), (ATTENTION, {"q", "qt", "flat"}, "shares")],
    ids=["residual", "attention"],
)
@pytest.mark.parametrize("flags", ["--atol 1e-4 --rtol 1e-4", f"--precision fp16 {LOOSELY}"])
def test_every_tensor_is_compared_and_the_engine_is_not_changed(
    device, model, stored, inside, flags
):
    line = f"--onnxrt --all-tensors --fail-fast --save-engine under_test.engine {flags}"
    sources = {x["name"]: x["source"] for x in compare(model, line, 0, device)["tensors"]}
    assert set(sources) == {name for node in model.graph.node for name in node.output}
    assert {sources[name] for name in stored} == {"stored"}
    assert (sources[inside], sources["y"]) == ("inside", "output")
    call(f"build m.onnx -o plain.engine --device {device} -O 0 {flags.split('--atol')[0]}")
    assert Path("plain.engine").read_bytes() == Path("under_test.engine").read_bytes()


def test_two_engines_are_compared_by_what_they_store(device):
    onnx.save(cancelling(), "m.onnx")
    call(f"build m.onnx -o half.engine --precision fp16 --device {device} -O 0")
    call("build m.onnx -o full.engine --device cpu")
    line = f"compare half.engine --device {device} {LOOSELY}"
    fault = json_of(f"{line} --reference full.engine", status=1)["fault"]
    assert (fault["layer"].split()[0], fault["subgraph"]) == ("/centred", None)
    fault = json_of(f"{line} --reference full.engine --model m.onnx", status=1)["fault"]
    assert fault["node"] == "/centred"
    assert "name it with --model" in call(f"{line} --onnxrt", 2).stderr
    assert json_of(f"compare full.engine --device {device} --atol 1e-2")["passed"]


def test_validate_fails_where_the_reference_is_nan_too():
    model = parse(
        """(float[8,64] x) => (float[8,64] y) {
            a = MatMul(x, w)  root = Sqrt(a)  b = Relu(root)  y = MatMul(b, w)
        }""",
        w=matrix(1),
    )
    compare(model, "")
    fault = compare(model, "--validate --reference none", 1)["fault"]
    assert (fault["is_not_finite"], fault["subgraph"]) == (True, ["/root"])


def test_random_inputs_are_those_of_numpys_legacy_generator():
    types = {"f": "float", "h": "float16", "l": "int64", "i": "int32", "u": "uint8", "b": "bool"}
    ports = ", ".join(f"{kind}[3,n] {name}" for name, kind in types.items())
    results = ", ".join(f"{kind}[3,n] {name}2" for name, kind in types.items())
    nodes = " ".join(f"{name}2 = Identity({name})" for name in types)
    flags = "--seed 7 --iterations 2 --input-shapes f:[3,5] --val-range [-2,9] u:[3,200] b:[0,1]"
    compare(parse(f"({ports}) => ({results}) {{ {nodes} }}"), f"{flags} --save-inputs in.npz")
    saved = np.load("in.npz")
    for run in range(2):
        random = np.random.RandomState(7 + run)
        expected = {
            "f": (random.random_sample((3, 5)) * 11 - 2).astype(np.float32),
            "h": (random.random_sample((3, 5)) * 11 - 2).astype(np.float16),
            "l": random.randint(-2, 10, (3, 5), np.int64),
            "i": random.randint(-2, 10, (3, 5), np.int32),
            "u": random.randint(3, 201, (3, 5), np.uint8),
            "b": random.randint(0, 2, (3, 5), np.bool_),
        }
        for name, values in expected.items():
            np.testing.assert_array_equal(saved[f"run {run}/{name}"], values, strict=True)
    assert len(json_of("compare m.onnx --load-inputs in.npz")["tensors"]) == 12


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("", 1),
        ("--atol 0.6", 0),
        ("--rtol 0.006", 0),
        ("--atol 0.4 --rtol 0.004", 1),
        ("--atol 0 y:0.6", 0),
        ("--atol y:0.1 5", 1),
        ("--atol 0.2 --check-error-stat mean", 0),
        ("--atol 0.2 --check-error-stat max", 1),
        ("--check-error-stat median", 0),
    ],
)
def test_an_error_fails_only_beyond_both_tolerances(flags, status):
    np.savez("in.npz", x=np.float32([100, 1, 2, 3]))
    np.savez("out.npz", y=np.float32([100.5, 1, 2, 3]))
    model = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")
    result = compare(model, f"--load-inputs in.npz --load-outputs out.npz {flags}", status)
    assert result["tensors"][0]["max_absolute"] == 0.5


def test_large_integers_and_shapes_must_be_equal():
    model = parse("(int64[2] x) => (int64[2] y) { y = Identity(x) }")
    np.savez("in.npz", x=np.array([2**60, 1]))
    flags = "--load-inputs in.npz --load-outputs out.npz --rtol 0"
    for wrong, failure in (([2**60 + 1, 1], "off, by up to 1"), ([[2**60, 1]], "reference is 1x2")):
        np.savez("out.npz", y=np.array(wrong))
        assert failure in compare(model, flags, 1)["tensors"][0]["failure"]


def test_polygraphys_files_are_read():
    def encoded(array):
        file = io.BytesIO()
        np.save(file, array)
        return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}

    inputs = {"image": normal(1, 3, 5, 6)}
    outputs = {name: {"values": encoded(x)} for name, x in reference(CONV, inputs).items()}
    Path("in.json").write_text(json.dumps([{"image": encoded(inputs["image"])}]))
    Path("out.json").write_text(json.dumps({"lst": [["onnxrt-runner", [{"outputs": outputs}]]]}))
    assert compare(CONV, "--load-inputs in.json --load-outputs out.json")["passed"]


@pytest.mark.parametrize("against", ["--onnxrt", "--reference cpu"])
def test_formats_and_in_place_outputs_are_undone_for_the_reference(device, against):
    formats = "--io-format image=uint8:hwc --io-format features=hwc --val-range [0,255]"
    compare(CONV, f"{formats} --shape image=1x6x5x3 --atol 1e-3 --all-tensors {against}", 0, device)
    compare(MLP, f"--in-place y=offset --atol 1e-3 {against}", 0, device)


def test_a_subgraph_keeps_the_bodies_and_functions_that_it_needs():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18, "local": 1]>
        model (float[4] x) => (float[4] y) {
            a = Neg(x)
            yes = Constant<value = bool {1}>()
            y = If(yes) <then_branch = t () => (float[4] r) { r = local.Root<slope = 0.5>(a) },
                         else_branch = e () => (float[4] s) { s = Abs(a) }>
        }
        <domain: "local", opset_import: ["": 18]>
        Root <slope> (v) => (w) { u = LeakyRelu<alpha: float = @slope>(v)  w = Sqrt(u) }"""
    )
    assert compare(model, "--validate --save-subgraph sub.onnx", 1)["fault"]["subgraph"] == ["y"]
    subgraph = onnx.load("sub.onnx")
    onnx.checker.check_model(subgraph, full_check=True)
    np.testing.assert_array_equal(reference(subgraph, {"a": np.float32([4] * 4)})["y"], [2] * 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--atol many", "is not a number"),
        ("--atol=-1", "0 or more"),
        ("--atol z:1", 'names "z"'),
        ("--val-range 0,1", "list in brackets"),
        ("--val-range [2,1]", "the lower first"),
        ("--val-range z:[0,1]", "no input"),
        ("--reference tensorrt", "no engine"),
        ("--onnxrt --python /bin/absent", "pip install onnxruntime"),
        ("--onnxrt --python /a(1)/python", r"/a\(1\)/python -m pip install"),
        ("--load-outputs m.onnx", "neither a .npz file"),
        ("--save-subgraph m.onnx", "its own source"),
    ],
)
def test_bad_usage_says_why(flags, cause):
    onnx.save(MLP, "m.onnx")
    assert cause in call(f"compare m.onnx --device cpu {flags}", 2).stderr


def test_an_install_without_a_python_takes_the_one_on_the_path(monkeypatch):
    """The one in bin/ is where a wheel's would be."""
    prefix = Path("home/me/.local")
    for file in (PREFIX / "bin/burnish", *PREFIX.glob("lib/*.so*")):
        (prefix / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, prefix / file.parent.name)
    Path("bin").mkdir()
    for name in ("python", "python3"):
        Path("bin", name).write_text(f"#!/bin/sh\necho 'this is {name}.'; exit 1")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    onnx.save(MLP, "m.onnx")
    result = call("compare m.onnx --device cpu --onnxrt", 2, program=prefix / "bin/burnish")
    assert "this is python3." in result.stderr
