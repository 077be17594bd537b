"""`burnish trtexec`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from command_line import BRIEFLY, COMMAND, call, json_of
from graphs import CONV, MLP, mlp_inputs, reference
from quantizable import DENSE, RESIDUAL, rows

QUICKLY = "--duration=0 --warmUp=0 --builderOptimizationLevel=0"


@pytest.fixture(autouse=True)
def models(scratch):
    for name, model in {"resnet": RESIDUAL, "mlp": MLP, "conv": CONV, "dense": DENSE}.items():
        onnx.save(model, f"{name}.onnx")


def trtexec(flags, device="cpu"):
    result = call(f"trtexec {QUICKLY} --device={'cpu' if device == 'cpu' else 0} {flags}")
    assert result.stdout.splitlines()[-1].startswith("&&&& PASSED TensorRT.trtexec [Burnish v")
    return result


def built(flags):
    trtexec(f"{flags} --saveEngine=m.trt --skipInference")
    return json_of("inspect m.trt --device cpu --layers")


def read(name):
    return json.loads(Path(name).read_text())


def test_a_script_runs_through_a_link_and_diff_reads_its_output(device):
    if ("cuda:0" in burnish.available_devices()) != (device == "cuda"):
        pytest.skip("the line takes the other device")
    Path("trtexec").symlink_to(COMMAND)
    line = (
        "--onnx=resnet.onnx --best --workspace=5000 --saveEngine=resnet.trt "
        "--inputIOFormats=fp32:chw --outputIOFormats=fp32:chw --noDataTransfers --dumpProfile "
        "--separateProfileRun"
    )
    log = call(line, program="./trtexec").stdout
    assert log.startswith("&&&& RUNNING ")
    assert log.endswith(f"# ./trtexec {line}\n")
    assert re.search(
        r"^\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] Throughput: [\d.]+ qps$", log, re.M
    )
    times = {name: float(ms) for name, ms in re.findall(r"\] (\S+) takes (\S+) ms", log)}
    assert len(times) >= 4
    assert times[re.search(r"Chosen precision: (\S+)", log)[1]] <= min(times.values()) / 0.98

    Path("run.log").write_text(log)
    diff = json_of(f"diff run.log resnet.trt {BRIEFLY}", status=(0, 1))
    assert diff["before_ms"] == float(re.search(r"GPU Compute Time:.*? median = (\S+)", log)[1])
    assert {layer["status"] for layer in diff["layers"]} == {"kept"}
    assert not any("lacks rows" in note for note in diff["notes"])


def test_the_exports(device):
    inputs = mlp_inputs(3)
    for name, array in inputs.items():
        array.tofile(f"{name}.bin")
    result = trtexec(
        "--onnx=mlp.onnx --noTF32 --shapes=x:3x32,offset:3x8 --loadInputs=x:x.bin,off*:offset.bin "
        "--iterations=7 --infStreams=2 --threads --includeDataTransfers --noSpinWait --noCudaGraph "
        "--avgRuns=4 --percentile=50,99.9 --dumpOutput --dumpLayerInfo --exportTimes=times.json "
        "--exportProfile=profile.json --exportOutput=output.json --exportLayerInfo=layers.json",
        device,
    )
    for setting in ("CUDA Graph: Disabled", "Spin-wait: Disabled", "Data transfers: Enabled"):
        assert setting in result.stdout
    assert result.stdout.count("Average on 4 runs") == 3
    assert "y: (3x8)" in result.stdout

    times = read("times.json")
    assert len(times) == 14
    for run in times:
        assert run["startEnqMs"] < run["endEnqMs"]
        assert run["startH2dMs"] <= run["endH2dMs"] == run["startComputeMs"] < run["endComputeMs"]
        assert run["endComputeMs"] == run["startD2hMs"] <= run["endD2hMs"]
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"])
        assert (run["h2dMs"] > 0) == (device == "cuda")
    slowest = max(run["computeMs"] for run in times)
    assert re.search(rf"GPU Compute Time: .*percentile\(99.9%\) = {slowest:g} ms\n", result.stdout)

    for output, (name, values) in zip(
        read("output.json"), reference(MLP, inputs).items(), strict=True
    ):
        assert (output["name"], output["dimensions"]) == (name, "x".join(map(str, values.shape)))
        np.testing.assert_allclose(output["values"], values.ravel(), atol=1e-4)

    count, *layers = read("profile.json")
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert layers[0]["timeMs"] == pytest.approx(layers[0]["averageMs"] * count["count"])
    info = read("layers.json")
    assert [layer["Name"] for layer in info["Layers"]] == [layer["name"] for layer in layers]
    assert info["Bindings"] == ["x", "offset", "y", "label"]
    last = next(layer for layer in info["Layers"] if layer["Name"] == "/head + /y")
    assert [(x["Name"], x["Dimensions"]) for x in last["Outputs"]] == [("y", [3, 8])]
    assert last["LayerType"] == "matmul"
    assert last["TacticName"]
    assert json_of("diff profile.json profile.json")["change_percent"] == 0


def test_pauses_lie_between_the_runs():
    trtexec("--onnx=mlp.onnx --iterations=3 --idleTime=30 --sleepTime=1 --exportTimes=times.json")
    first, second, _ = read("times.json")
    assert second["startEnqMs"] - first["endEnqMs"] >= 30


def test_profiles_and_formats():
    engine = built(
        "--onnx=conv.onnx --inputIOFormats=uint8:hwc8+hwc --outputIOFormats=fp16:chw "
        "--profile=0 --minShapes=image:1x3x4x4 --optShapes=image:1x3x8x6 --maxShapes=image:4x3x9x9 "
        "--profile=1 \"--optShapes='im*':2x3x5x7\""
    )
    assert [engine[side][0]["dtype"] for side in ("inputs", "outputs")] == ["uint8", "float16"]
    assert [profile["shapes"]["image"] for profile in engine["profiles"]] == [
        {"min": [1, 4, 4, 3], "opt": [1, 8, 6, 3], "max": [4, 9, 9, 3]},
        {"min": [2, 5, 7, 3], "opt": [2, 5, 7, 3], "max": [2, 5, 7, 3]},
    ]
    assert "dimensions 2x5x7x3" in trtexec("--loadEngine=m.trt --useProfile=1").stdout
    assert "dimensions 3x4x5x3" in trtexec("--loadEngine=m.trt --shapes=image:3x3x4x5").stdout
    error = call("trtexec --loadEngine=m.trt --useProfile=1 --shapes=image:3x3x4x5", 2).stderr
    assert "profile 1 does not take these sizes" in error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--workspace=5", ["--workspace-limit=5242880"]),
        ("--memPoolSize=workspace:1.5K", ["--workspace-limit=1536"]),
        ("--tacticSources=-CUDNN,-CUBLAS_LT,+cudnn", ["--disable-library=cublaslt"]),
        ("--maxAuxStreams=0 --avgTiming=16", ["--no-overlap"]),
        ("--layerPrecisions=/h*:fp16,/hidden:int8", ["--layer-precision=/head=fp16"]),
        ("--layerPrecisions=*:fp16 --precisionConstraints=none", []),
        ("--layerPrecisions=absent:fp16 --precisionConstraints=prefer", []),
    ],
)
def test_a_build_flag_reaches_the_engine(flags, expected):
    stored = built(f"--onnx=mlp.onnx {flags}")["flags"]
    assert [flag for flag in stored if flag != "--optimization-level=0"] == expected


def test_a_timing_cache_is_written_and_an_idle_flag_gets_a_note():
    result = trtexec(
        "--onnx=mlp.onnx --buildOnly --timingCacheFile=c --explicitBatch --minTiming=2"
    )
    assert Path("c").read_bytes().startswith(b"BURNISH")
    assert "[W] --explicitBatch has no effect" in result.stderr
    assert "Throughput" not in result.stdout


def test_an_engine_with_made_up_ranges_serves_only_for_timing(device):
    line = f"build dense.onnx -o m.engine --quantize int8 --timing-only -O 0 --device {device}"
    assert "int8" in call(f"{line} --layers").stdout
    for command in ("run", "compare"):
        assert "serves only for timing" in call(f"{command} m.engine", 2).stderr
    with pytest.raises(burnish.InputError, match="allow_timing_only"):
        burnish.load("m.engine")
    burnish.load("m.engine", device=device, allow_timing_only=True).save("again.engine")
    assert json_of(f"inspect again.engine --device {device}")["timing_only"]
    for command in ("run --allow-timing-only", f"bench {BRIEFLY}", f"profile {BRIEFLY}"):
        call(f"{command} m.engine --device {device}")
    assert "only for timing" in trtexec("--loadEngine=m.engine", device).stderr


def test_a_calibration_cache_gives_real_ranges():
    burnish.calibrate(DENSE, rows(2), device="cpu").save("ranges.cache")
    result = trtexec("--onnx=dense.onnx --int8 --calib=ranges.cache --saveEngine=m.trt --verbose")
    assert "2 layers are quantized to int8" in result.stdout
    assert "[V] [Burnish]" in result.stdout
    call("run m.trt")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--onnx=mlp.onnx --useDLACore=0", "--useDLACore=0: Burnish does not run on the DLA"),
        ("--uff=m.uff", "does not read UFF"),
        ("--deploy=m.prototxt", "Caffe"),
        ("--onnx=mlp.onnx --plugins=libx.so", "TensorRT plugins"),
        ("--loadEngine=m.plan", "it is a TensorRT plan"),
        ("--onnx=mlp.onnx --saveengin=m", "the nearest is --saveEngine"),
        ("--onnx mlp.onnx", "it needs a value, as in --onnx=FILE"),
        ("--onnx=mlp.onnx --fp16=1", "takes no value"),
        ("--fp16", "either --onnx=FILE or --loadEngine=FILE"),
        ("--onnx=mlp.onnx --iterations=1.5", "whole number"),
        ("--onnx=mlp.onnx --shapes=z:1x2", 'no "z"'),
        ("--onnx=mlp.onnx --shapes=1x2", "a name, a colon and a value"),
        ("--onnx=mlp.onnx --minShapes=x:1x32", "no --optShapes"),
        ("--onnx=conv.onnx --inputIOFormats=fp16:chw32", "does not have the format"),
        ("--onnx=mlp.onnx --layerPrecisions=z:fp32 --precisionConstraints=obey", "matches no node"),
        ("--onnx=mlp.onnx --loadInputs=x:m.plan", "it has 8 bytes, but 1x32 of float32 takes 128"),
        ("--onnx=mlp.onnx --saveEngine=mlp.onnx", "its own source"),
    ],
)
def test_a_refusal_names_its_cause_and_ends_in_failed(flags, cause):
    Path("m.plan").write_bytes(b"ftrt\0\0\0\0")
    result = call(f"trtexec --device=cpu {flags}", 2)
    assert cause in result.stderr.split("[E] ", 1)[1]
    assert result.stdout.splitlines()[-1].startswith("&&&& FAILED ")
