"""Plugins: examples/gate_plugin.cpp, and tests/cpp/probe_plugin.c for the rest of the C ABI."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from graphs import assert_matches, normal, parse

PREFIX = Path(burnish.__file__).parents[4]
FOLDER = PREFIX / "lib" / "burnish-tests"
GATE = FOLDER / "libgate_plugin.so"
PROBE = FOLDER / "libprobe_plugin.so"

GATED = parse(
    """(float[n,16] x) => (float[n,8] y) {
        hidden = MatMul(x, w1)
        gated = com.example.Gate<slope = 0.25>(hidden)
        y = MatMul(gated, w2)
    }""",
    w1=normal(16, 48) / 4,
    w2=normal(24, 8) / 5,
)
JOINED = parse("(int64[n] a, int64[m] b) => (int64[k] y) { y = probe.Join(a, b) }")


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    burnish.load_plugin(GATE)
    burnish.load_plugin(PROBE)


def gate(x, slope=0):
    values, gates = np.split(x, 2, axis=-1)
    return values * np.where(gates < 0, gates * np.float32(slope), gates)


def gated(x):
    return {"y": gate(x @ normal(16, 48) / 4, 0.25) @ normal(24, 8) / 5}


def engine_of(model, device="cpu", **options):
    return burnish.build(model, device=device, optimization_level=0, **options)


def command(*arguments, status=0, **environment):
    result = subprocess.run(
        [PREFIX / "bin" / "burnish", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_example_runs_between_other_layers(device, precision):
    engine = engine_of(GATED, device, precision=precision)
    assert engine.plugins == [burnish.PluginInfo("gate", 1, ("com.example.Gate",))]
    engine.save("gated.engine")
    for each in (engine, burnish.load("gated.engine", device=device)):
        for seed, rows in enumerate((3, 40, 3, 3, 3)):
            x = normal(rows, 16, seed=seed)
            assert_matches(each.run({"x": x}), gated(x), precision)


def test_the_shape_rule_is_symbolic(device):
    model = parse("(float[n,d] x) => (float[n,h] y) { t = Transpose(x) y = com.example.Gate(t) }")
    engine = engine_of(model, device, shapes={"x": ((0, 0), (4, 4), (64, 64))})
    assert engine.outputs[0].axes == ("d", "n/2")
    for x in (normal(6, 5), normal(2, 1), normal(0, 3)):
        np.testing.assert_allclose(engine.run({"x": x})["y"], gate(x.T), 1e-6, strict=True)
    with pytest.raises(burnish.InputError, match="n%2"):
        engine.run({"x": normal(5, 4)})


def test_it_runs_in_a_loop_and_on_constants(device):
    model = parse(
        """(int64 trips) => (float[2] y) {
            start = com.example.Gate(w)
            y = Loop(trips, "", start) <body = g (i, c, v) => (d, u) {
                d = Identity(c)
                twice = Concat<axis = 0>(v, v)
                u = com.example.Gate(twice)
            }>
        }""",
        w=np.float32([2, 3, 1, 1]),
    )
    engine = engine_of(model, device)
    assert engine.run({"trips": np.int64(2)})["y"].tolist() == [16, 81]


def test_weights_keep_their_type_and_sizes_may_come_from_data(device):
    model = parse(
        """(float[n,16] x, bool[16] keep) => (float[n,h] y, float[n,24] z) {
            kept = Compress<axis = 1>(x, keep)
            y = com.example.Gate(kept)
            gated = com.example.Gate(w)
            z = MatMul(x, gated)
        }""",
        w=normal(16, 48),
    )
    engine = engine_of(model, device, precision="fp16")
    x = normal(3, 16)
    for count in (6, 0, 16):
        outputs = engine.run({"x": x, "keep": np.arange(16) < count})
        assert_matches(outputs, {"y": gate(x[:, :count]), "z": x @ gate(normal(16, 48))}, "fp16")
    with pytest.raises(burnish.InputError, match=r"node \"/y\" does not accept the sizes"):
        engine.run({"x": x, "keep": np.arange(16) < 5})


def test_it_takes_the_place_of_a_function():
    model = parse("(float[2] x) => (float[1] y) { y = com.example.Gate(x) }")
    body = [onnx.helper.make_node("Neg", ["a"], ["b"])]
    model.functions.append(
        onnx.helper.make_function("com.example", "Gate", ["a"], ["b"], body, model.opset_import)
    )
    assert engine_of(model).run({"x": np.float32([2, 3])})["y"].tolist() == [6]


def test_a_host_operator_with_two_outputs_and_a_workspace(device):
    model = parse(
        """(int64[n] a, int64[m] b) => (int64[k] y) {
            doubled = Add(a, a)
            joined, total = probe.Join(doubled, b)
            y = Sub(total, joined)
        }"""
    )
    engine = engine_of(model, device)
    a, b = np.array([1, 2, 2**40]), np.array([5, 7])
    expected = [2**41 + 18 - value for value in (7, 5, 2**41, 4, 2)]
    with pytest.raises(burnish.Error, match=r"probe\.Join failed: an element is negative"):
        engine.run({"a": -a, "b": b})
    with pytest.raises(burnish.InputError, match="m <= n"):
        engine.run({"a": b, "b": a})
    assert engine.run({"a": a, "b": b})["y"].tolist() == expected


def test_attributes_survive_the_engine_file():
    network = burnish.Network(opset=18)
    attributes = {"a": -(2**63), "b": [0.1, -np.inf, 1e300], "c": b"%; :\0[\xff", "d": [], "e": ""}
    network.add_output("text", network.add_node("probe.Echo", [], **attributes))
    engine_of(network).save("echo.engine")
    assert burnish.load("echo.engine", device="cpu").run({})["text"].tobytes() == (
        b"a=-9223372036854775808,|b=0.10000000000000001,-inf,1.0000000000000001e+300,|"
        b"c=%; :\0[\xff|d=|e=|"
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = com.example.Gate(i)", '"/y".*plugin "gate": its input must be float32'),
        ("y = com.example.Gate(odd)", '"/y".*sizes do not fit'),
        ("y = com.example.Gate()", "input 0 is missing"),
        ("y = com.example.Gate<slope = 1>(x)", '"slope" must be floating-point'),
        ("y = com.example.Gate<slope = float {1}>(x)", "not numbers or a string"),
        ("z, y = com.example.Gate(x)", "does not set output 1"),
        ('y = probe.Join("", i)', "input 0"),
        ("y = probe.CudaOnly(i, i)", "only for CUDA"),
    ],
)
def test_misuse_is_explained(node, message):
    with pytest.raises(burnish.InputError, match=message):
        engine_of(parse(f"(float[4] x, float[3] odd, int64[2] i) => (float[2] y) {{ {node} }}"))


def test_files_that_are_not_plugins():
    Path("text.so").write_text("not a library")
    Path("copy.so").write_bytes(GATE.read_bytes())
    for path, message in {
        "missing.so": "cannot load the plugin",
        "text.so": "cannot load the plugin",
        PREFIX / "lib" / "libburnish.so": "not a Burnish plugin",
        "copy.so": "supplies already",
    }.items():
        with pytest.raises(burnish.InputError, match=message):
            burnish.load_plugin(path)


def test_every_command_takes_plugins(device):
    onnx.save(GATED, "gated.onnx")
    np.save("x.npy", normal(3, 16))
    options = ["--plugin", GATE, "--plugin", PROBE, "--device", device]
    built = command("build", "gated.onnx", "-o", "gated.engine", "-O0", "--json", *options)
    assert json.loads(built)["plugins"] == [
        {"name": "gate", "version": 1, "operators": ["com.example.Gate"]}
    ]
    command("run", "gated.engine", "-i", "x.npy", "-o", "y.npy", *options)
    assert_matches({"y": np.load("y.npy")}, gated(normal(3, 16)))
    command("bench", "gated.engine", "--warmup", "0", "--seconds", "0", *options)


def test_an_engine_names_its_plugin_and_holds_no_path():
    engine_of(JOINED).save("join.engine")
    onnx.save(JOINED, "join.onnx")
    np.save("v.npy", np.arange(3))
    assert PROBE.stem.encode() not in Path("join.engine").read_bytes()
    run = ["run", "join.engine", "--device", "cpu", "-i", "a=v.npy", "-i", "b=v.npy"]
    assert 'version 1 of the plugin "probe" for probe.Join' in command(*run, status=2)
    assert "--plugin" in command("run", "join.onnx", "--device", "cpu", status=2)
    run += ["--plugin", PROBE]
    command(*run)
    assert 'version 2 of "probe" is loaded' in command(*run, status=2, PROBE_VERSION="2")
    assert "ABI version 99" in command(*run, status=2, PROBE_ABI="99")
    assert "disagrees with the engine" in command(*run, status=2, PROBE_EXTRA="1")


def test_a_cpp_program_links_the_plugin_in(device):
    result = subprocess.run([FOLDER / "define_network", device], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("y: 2x2 = 3 -1 28 3\n", 0), result.stderr
