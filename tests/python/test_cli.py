"""The `burnish` command, as it is installed beside the package."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from bad_files import NOT_MODELS
from command_line import BRIEFLY, call, json_of
from graphs import MLP, assert_matches, mlp_engine, mlp_inputs, parse, reference

STATISTICS = ["min", "mean", "median", "p90", "p95", "p99", "max"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MLP, "mlp.onnx")
    mlp_engine("cpu").save("mlp.engine")
    np.save("x.npy", mlp_inputs()["x"])
    onnx.save_tensor(onnx.numpy_helper.from_array(mlp_inputs()["offset"]), "offset.pb")


def error_of(line, status=2, **options):
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    result = call(line, status, **options)
    assert result.stdout == ""
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before
    return result.stderr[result.stderr.index("error: ") :]


def test_help_and_version():
    assert call("--version").stdout == f"burnish {burnish.__version__}\n"
    assert all(name in call("--help").stdout for name in ("build", "run", "bench"))
    assert "--precision" in call("build --help").stdout


def test_an_in_place_output_is_saved_like_any_other(device):
    built = json_of(f"build mlp.onnx -o new.engine --device {device} -O 0 --in-place y=offset")
    assert built["outputs"][0]["overwrites"] == "offset"
    call(f"run --input x=x.npy --input offset=offset.pb new.engine --device {device} -o y=y.npy")
    np.testing.assert_allclose(np.load("y.npy"), reference(MLP, mlp_inputs())["y"], atol=1e-4)


def test_build_run_and_bench(device):
    call(f"build mlp.onnx -o new.engine --device {device} -O 1")
    inputs = "--input x=x.npy --input offset=offset.pb"
    result = json_of(f"run {inputs} new.engine --device {device} --output-dir out -o y=y.npy")
    expected = reference(MLP, mlp_inputs())
    assert_matches({"y": np.load("y.npy"), "label": np.load("out/label.npy")}, expected)
    assert result["device"].startswith(device)
    y = result["outputs"]["y"]
    assert (y["dtype"], y["shape"], y["file"]) == ("float32", [5, 8], "y.npy")
    assert y["mean"] == pytest.approx(expected["y"].mean(), abs=1e-4)

    result = json_of(f"bench new.engine --device {device} {inputs} {BRIEFLY}")
    assert result["iterations"] >= 20
    assert result["throughput"] > 0
    assert result["shapes"] == {"x": [5, 32], "offset": [5, 8]}
    for phase in ("latency", "enqueue", "host_to_device", "compute", "device_to_host"):
        assert list(result[phase]) == STATISTICS
    assert (result["host_to_device"]["mean"] > 0) == (device == "cuda")


def test_build_options_reach_the_engine():
    result = json_of(
        "build mlp.onnx -o new.engine --device cpu --precision fp16 --layer-precision /head=fp32 "
        "--io-format y=float16 --profile x=1x32,offset=1x8 --profile x=2x32:8x32:16x32 --threads 1 "
        "--workspace-limit 64MiB --disable-library cudnn --timing-cache cache -O 0 --layers"
    )
    assert result["bytes"] == os.path.getsize("new.engine")
    assert result["outputs"][0]["dtype"] == "float16"
    assert [profile["shapes"]["x"] for profile in result["profiles"]] == [
        {"min": [1, 32], "opt": [1, 32], "max": [1, 32]},
        {"min": [2, 32], "opt": [8, 32], "max": [16, 32]},
    ]
    layers = result["profiles"][1]["layers"]
    assert [x["dtype"] for x in layers if x["kind"] == "matmul"] == ["float16", "float32"]
    assert len(burnish.load("new.engine", device="cpu").profiles) == 2


@pytest.mark.parametrize("source", ["mlp.onnx", "mlp.engine"])
def test_shape_sizes_random_inputs(source):
    options = f"{source} --device cpu --shape x=3x32 --shape offset=3x8"
    result = call(f"run {options}")
    assert "y: float32 3x8" in result.stdout
    assert "random" in result.stderr
    text = call(f"bench {options} {BRIEFLY}").stdout
    assert all(word in text for word in ["x: 3x32", "throughput", "host-to-device", *STATISTICS])


def test_build_rewrites_an_engine_in_place():
    call("build mlp.engine -o mlp.engine --device cpu")
    engine = burnish.load("mlp.engine", device="cpu")
    assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_awkward_output_names_get_separate_files():
    model = parse("(float[5,32] x) => (float[5,32] a, float[5,32] b) { a = Neg(x) b = Abs(x) }")
    for node, output, name in zip(
        model.graph.node, model.graph.output, ["/head/y", ":head:y"], strict=True
    ):
        node.output[0] = output.name = name
    onnx.save(model, "names.onnx")
    outputs = json_of("run names.onnx --device cpu --input x.npy --output-dir out")["outputs"]
    assert len(os.listdir("out")) == 2
    np.testing.assert_array_equal(np.load(outputs["/head/y"]["file"]), -np.load("x.npy"))
    np.testing.assert_array_equal(np.load(outputs[":head:y"]["file"]), abs(np.load("x.npy")))


def test_logs_go_to_standard_error():
    quiet, verbose = (call(f"build mlp.onnx -o new.engine --device cpu -{x}") for x in "qv")
    assert quiet.stderr == ""
    assert verbose.stderr != ""
    assert quiet.stdout.count("\n") == verbose.stdout.count("\n")


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_not_a_model(kind):
    content, cause = NOT_MODELS[kind]
    Path("bad.onnx").write_bytes(content)
    assert cause in error_of("build bad.onnx -o mlp.engine --device cpu")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no command"),
        ("polish mlp.onnx", "polish"),
        ("build mlp.onnx", "--output"),
        ("build absent.onnx -o new.engine", "absent.onnx: cannot open"),
        ("build absent.onnx -o absent/new.engine", "absent/new.engine: cannot write"),
        ("build mlp.onnx -o .", "folder"),
        ("build mlp.onnx -o ./mlp.onnx", "replace the model"),
        ("build mlp.onnx -o new.engine --precision fp12", "fp12"),
        ("build mlp.onnx -o new.engine --shape x", "NAME=VALUE"),
        ("build mlp.onnx -o new.engine --shape x=1x32:2x32", "MIN:OPT:MAX"),
        ("build mlp.onnx -o new.engine --shape x=1x32 --shape x=2x32", "twice"),
        ("build mlp.onnx -o new.engine --shape x=1x32 --profile x=2x32", "--profile"),
        ("run mlp.engine --precision fp16", "--precision"),
        ("run mlp.engine --tune sometimes", "sometimes"),
        ("run mlp.engine --device cpu --input z=x.npy", '"z"'),
        ("run mlp.engine --device cpu --input x.npy", "NAME=FILE"),
        ("run mlp.engine --device cpu --input x=x.npy", "offset"),
        ("run mlp.engine --device cpu --input x=x.npy --input offset=x.npy", "5x32"),
        ("run mlp.engine --device cpu --output z=z.npy", '"z"'),
        ("bench mlp.engine --device cpu --shape x=1x32:2x32:3x32", "range"),
    ],
)
def test_bad_usage_exits_with_2(line, cause):
    assert cause in error_of(line)


def test_cuda_without_a_gpu_exits_with_3():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "GPU" in error_of("build mlp.onnx -o new.engine --device cuda", 3, env=hidden)


def test_a_write_that_fails_midway_leaves_the_old_engine():
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    line = "build mlp.onnx -o mlp.engine --device cpu --precision fp16"
    assert "mlp.engine: cannot write" in error_of(line, preexec_fn=limit_file_size)
