"""`burnish profile`, and the streams of `burnish bench`."""

import csv
import itertools
import json
import os
from pathlib import Path

import onnx
import pytest

import burnish
from command_line import BRIEFLY, TEST_LIBRARIES, call, json_of
from graphs import MLP, normal, parse
from quantizable import RESIDUAL

pytestmark = pytest.mark.usefixtures("scratch")


def profile_of(model, device, flags=""):
    onnx.save(model, "m.onnx")
    return json_of(f"profile m.onnx --device {device} -O 0 {BRIEFLY} {flags}")


def layer_with(profile, source):
    return next(x for x in profile["layers"] if source in x["sources"] and not x["is_reformat"])


def test_each_node_is_in_a_layer_whose_work_is_counted(device):
    profile = profile_of(RESIDUAL, device, "--shape x=2x3x16x16 --precision fp16")
    layers = profile["layers"]
    computing = {node.name for node in RESIDUAL.graph.node} - {"/both", "/flat"}
    assert {source for layer in layers for source in layer["sources"]} >= computing
    assert len({layer["name"] for layer in layers}) == len(layers)
    assert all(layer["ms"] > 0 and layer["tactic"] and layer["floor_ms"] > 0 for layer in layers)
    assert profile["layers_ms"] == pytest.approx(sum(layer["ms"] for layer in layers))
    assert profile["compute"]["iterations"] == profile["layer_iterations"] == 20

    layer = layer_with(profile, "/again")
    assert (layer["name"], layer["kind"]) == ("/again + /summed + /d", "conv")
    assert layer["precision"] == "float16"
    elements = 2 * 32 * 16 * 16
    assert layer["flops"] == elements * (2 * 32 * 9 + 2)
    assert layer["bytes"] == 2 * (2 * elements + 32 * 32 * 9)
    assert layer["flops_per_second"] == pytest.approx(1e3 * layer["flops"] / layer["ms"])
    most = profile["ceilings"]
    floor = 1e3 * max(layer["flops"] / most["fp16"], layer["bytes"] / most["bytes"])
    assert layer["times_floor"] == pytest.approx(layer["ms"] / floor)
    assert [layers[i]["sources"][-1] for i in layer["producers"]] == ["/c"]


def test_a_loop_counts_each_trip_and_a_branch_only_if_it_is_taken(device):
    model = parse(
        """(float[4,8] x) => (float[4,8] y) {
            trips = Constant<value = int64 {70}>()
            looped = Loop(trips, , x) <body = body (int64 i, bool go, float[4,8] h)
                => (bool more, float[4,8] next) { more = Identity(go)  next = MatMul(h, w) }>
            total = ReduceSum<keepdims = 0>(x)
            same = Equal(total, total)
            y = If(same) <then_branch = a () => (float[4,8] taken) { taken = Tanh(looped) },
                          else_branch = b () => (float[4,8] other) { other = Exp(looped) }>
        }""",
        w=normal(8, 8) / 4,
    )
    profile = profile_of(model, device)
    product = layer_with(profile, "next")
    assert (product["calls"], product["flops"]) == (70, 70 * 2 * 4 * 8 * 8)
    assert layer_with(profile, "taken")["producers"]
    assert not any("other" in layer["sources"] for layer in profile["layers"])


def test_a_plugin_is_a_layer(device):
    model = parse("(float[4,8] x) => (float[4,4] y) { a = Exp(x)  y = com.example.Gate(a) }")
    profile = profile_of(model, device, f"--plugin {TEST_LIBRARIES}/libgate_plugin.so")
    plugin = layer_with(profile, "/y")
    assert (plugin["kind"], plugin["producers"], plugin["calls"]) == ("plugin", [0], 1)
    assert plugin["ms"] > 0


def test_the_table_the_trace_and_the_csv_agree_with_the_json():
    profile = profile_of(RESIDUAL, "cpu", "--trace trace.json --csv layers.csv")
    names = [layer["name"] for layer in profile["layers"]]
    slices = [
        x for x in json.loads(Path("trace.json").read_text())["traceEvents"] if x["ph"] == "X"
    ]
    assert [x["name"] for x in slices] == names
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in itertools.pairwise(slices))
    assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(
        1e3 * profile["layers_ms"], abs=0.1
    )
    with open("layers.csv", newline="") as file:
        rows = [(row["name"], float(row["ms"])) for row in csv.DictReader(file)]
    assert rows == [(layer["name"], layer["ms"]) for layer in profile["layers"]]

    Path("p.json").write_text(json.dumps(profile))
    assert json_of("profile p.json") == profile | {"origin": "p.json"}
    slowest = max(profile["layers"], key=lambda layer: layer["ms"])["name"]
    table = call("profile p.json --top 1").stdout
    assert [name for name in names if f"  {name}\n" in table] == [slowest]
    assert "its own source" in call("profile p.json --csv p.json", 2).stderr


def test_each_layer_has_an_nvtx_range(device):
    onnx.save(MLP, "m.onnx")
    built = json_of(f"build m.onnx -o m.engine --device {device} -O 0 --layers")
    recorder = {"NVTX_INJECTION64_PATH": str(TEST_LIBRARIES / "libnvtx_recorder.so")}
    lines = call(f"run m.engine --device {device}", env=os.environ | recorder).stderr.splitlines()
    ranges = [line for line in lines if line.startswith(("push", "pop"))]
    layers = built["profiles"][0]["layers"]
    assert ranges == [line for layer in layers for line in (f"push {layer['name']}", "pop")]


@pytest.mark.parametrize("flags", ["", "--thread-per-stream", "--no-cuda-graph"])
def test_each_stream_makes_its_runs(device, flags):
    onnx.save(MLP, "m.onnx")
    result = json_of(f"bench m.onnx --device {device} -O 0 {BRIEFLY} --streams 3 {flags}")
    assert (result["streams"], result["iterations"]) == (3, 60)
    assert result["compute"]["min"] > 0


def test_streams_from_python(mlp):
    assert mlp.benchmark(seconds=0, warmup_seconds=0, iterations=4, streams=2).iterations == 8
    with pytest.raises(burnish.InputError, match="cannot have 0 streams"):
        mlp.benchmark(streams=0)


@pytest.mark.gpu
def test_a_model_that_does_less_than_its_transfers_is_flagged():
    onnx.save(parse("(float[16777216] x) => (float[16777216] y) { y = Relu(x) }"), "m.onnx")
    assert "bound by transfers" in call(f"bench m.onnx -O 0 {BRIEFLY}").stderr
