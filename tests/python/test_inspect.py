"""`burnish inspect` and `burnish doctor`."""

import os
from pathlib import Path

import onnx
import onnxruntime
import pytest

import burnish
from command_line import TEST_LIBRARIES, call, json_of
from graphs import MLP, parse

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_model():
    onnx.save(MLP, "m.onnx")
    info = json_of("inspect m.onnx --layers")
    assert [(x["name"], x["axes"]) for x in info["outputs"]] == [
        ("y", ["n", "8"]),
        ("label", ["n"]),
    ]
    assert {node["name"] for node in info["nodes"]} == {node.name for node in MLP.graph.node}
    assert (info["opset"], info["operators"]["Gemm"], info["unsupported"]) == (18, 1, [])
    assert info["weight_bytes"] == sum(len(weight.raw_data) for weight in MLP.graph.initializer)
    assert "every node is supported" in call("inspect m.onnx").stdout


def test_each_unsupported_node_is_listed():
    text = "(float[n,4] x) => (float[n,4] y) { a = my.First(x)  b = Relu(a)  y = my.Second(b) }"
    onnx.save(parse(text), "m.onnx")
    info = json_of("inspect m.onnx")
    assert [(x["name"], x["op"]) for x in info["unsupported"]] == [
        ("/a", "my.First"),
        ("/y", "my.Second"),
    ]
    assert info["inputs"][0]["axes"] == ["n", "4"]
    assert "unsupported: /a (my.First)" in call("inspect m.onnx").stdout


def test_an_engine(device):
    onnx.save(MLP, "m.onnx")
    flags = ["--precision=fp16", "--shape=x=1x32:4x32:8x32", "--optimization-level=1"]
    call(f"build m.onnx -o m.engine --device {device} {' '.join(flags)}")
    info = json_of(f"inspect m.engine --device {device} --layers")
    assert (info["producer"], info["flags"]) == (burnish.__version__, flags)
    (profile,), (tuning,) = info["profiles"], info["tuning"]
    assert profile["shapes"]["offset"]["max"] == [8, 8]
    assert profile["activation_bytes"] >= 4 * 64 * 2
    first = next(layer for layer in profile["layers"] if layer["name"] == "/body + /hidden")
    assert [x["name"] for x in first["outputs"]] == ["hidden"]
    assert ("NVRTC" in tuning["software"]) == (device == "cuda")
    # Another device still shows what the file holds for this one.
    assert tuning in json_of("inspect m.engine --device cpu --layers")["tuning"]
    assert "1x32 to 8x32, tuned at 4x32" in call("inspect m.engine").stdout


def findings(status=0, **options):
    return {x["name"]: x for x in json_of("doctor", status=status, **options)["findings"]}


def test_the_doctor_gives_each_librarys_version_and_path(device):
    found = findings(status=(0, 1))
    assert found["ONNX Runtime"]["version"] == onnxruntime.__version__
    for name in ("NVRTC", "cuBLASLt", "CUDA runtime", "cuDNN", *["Driver"] * (device == "cuda")):
        assert found[name]["status"] == "ok"
        assert found[name]["version"][0].isdigit()
        assert Path(found[name]["path"]).is_file()
    if device == "cuda":
        assert "Compute Capability" in found["GPU 0"]["detail"]
        assert call("doctor").stdout.endswith("The GPU is ready.\n")


def with_driver(version):
    Path("libcuda.so.1").symlink_to(TEST_LIBRARIES / "libhollow_driver.so")
    return os.environ | {"LD_LIBRARY_PATH": os.getcwd(), "HOLLOW_DRIVER_VERSION": str(version)}


def test_the_doctor_finds_a_driver_that_is_too_old():
    driver = findings(1, env=with_driver(11080))["Driver"]
    assert (driver["status"], driver["version"]) == ("mismatched", "CUDA 11.8")
    assert "545 or later" in driver["remedy"]


def test_the_doctor_finds_libraries_that_are_too_new_for_the_driver():
    environment = with_driver(12040)
    cudnn = findings(1, env=environment)["cuDNN"]
    assert (cudnn["status"], cudnn["is_fault"]) == ("mismatched", True)
    assert cudnn["detail"] == "it is for CUDA 13, and the driver has 12.4"
    assert cudnn["remedy"].endswith("pip install nvidia-cudnn-cu12")
    assert f"cost: {cudnn['cost']}" in call("doctor", 1, env=environment).stdout
