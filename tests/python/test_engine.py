"""Building, saving, loading and running through the Python API."""

import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import burnish
from graphs import MLP, assert_matches, mlp_engine, mlp_inputs, parse, reference, references


@pytest.mark.parametrize("form", ["str", "path", "bytes", "proto", "network"])
def test_builds_from_every_form_of_a_model(mlp_file, form):
    source = {
        "str": str(mlp_file),
        "path": mlp_file,
        "bytes": mlp_file.read_bytes(),
        "proto": MLP,
        "network": burnish.Network.from_onnx(mlp_file),
    }[form]
    engine = burnish.build(source, device="cpu")
    assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_describes_itself(mlp, device):
    assert mlp.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert mlp.inputs == [
        burnish.TensorInfo("x", "float32", (-1, 32), ("n", "32")),
        burnish.TensorInfo("offset", "float32", (-1, 8), ("n", "8")),
    ]
    assert [(o.name, o.dtype, o.shape) for o in mlp.outputs] == [
        ("y", "float32", (-1, 8)),
        ("label", "int64", (-1,)),
    ]
    first, second = (layer for layer in mlp.layers() if layer.kind == "matmul")
    assert {"/body", "/hidden"} <= set(first.sources)
    assert {"/head", "/y"} <= set(second.sources)
    assert mlp.stats.weight_bytes >= 4 * (32 * 64 + 64 + 64 * 8)
    assert "x: float32[n, 32]" in repr(mlp)


def test_loading_times_and_compiles_nothing(mlp, device, tmp_path):
    mlp.save(tmp_path / "mlp.engine")
    loaded = burnish.load(tmp_path / "mlp.engine", device=device, tune="error")
    assert (loaded.stats.tactics_timed, loaded.stats.kernels_compiled) == (0, 0)
    assert [layer.tactic for layer in loaded.layers()] == [layer.tactic for layer in mlp.layers()]
    np.testing.assert_array_equal(loaded.run(mlp_inputs())["y"], mlp.run(mlp_inputs())["y"])
    assert os.listdir(tmp_path) == ["mlp.engine"]


@pytest.mark.gpu
@pytest.mark.parametrize(("built_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_an_engine_loads_on_the_other_device(built_on, loaded_on, tmp_path):
    mlp_engine(built_on).save(tmp_path / "mlp.engine")
    loaded = burnish.load(tmp_path / "mlp.engine", device=loaded_on)
    assert loaded.device.startswith(loaded_on)
    assert_matches(loaded.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_a_timing_cache_spares_the_second_build(device, tmp_path):
    options = {"device": device, "timing_cache": tmp_path / "cache", "optimization_level": 1}
    burnish.build(MLP, **options)
    again = burnish.build(MLP, **options)
    assert (tmp_path / "cache").is_file()
    assert (again.stats.tactics_timed, again.stats.kernels_compiled) == (0, 0)


@pytest.mark.parametrize("one_file", [True, False])
def test_an_engine_outlives_the_external_data(tmp_path, one_file):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(
        onnx.load_from_string(MLP.SerializeToString()),
        folder / "mlp.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        size_threshold=0,
    )
    assert len(os.listdir(folder)) == (2 if one_file else 5)
    burnish.build(folder / "mlp.onnx", device="cpu").save(tmp_path / "mlp.engine")
    for file in folder.iterdir():
        file.unlink()
    engine = burnish.load(tmp_path / "mlp.engine", device="cpu")
    assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()))


def test_a_later_run_leaves_earlier_outputs_alone(mlp):
    batches = [mlp_inputs(seed=seed) for seed in range(4)]
    results = [mlp.run(inputs) for inputs in batches]
    for outputs, expected in zip(results, references(MLP, batches), strict=True):
        assert_matches(outputs, expected)
        assert outputs["y"].flags.writeable


def test_outputs_that_need_no_kernel_are_still_new_arrays(device):
    model = parse(
        """(float[n] x) => (float[n] same, float[n] twin, int64[1] size, float[2] fixed) {
            same = Identity(x)
            twin = Identity(x)
            size = Shape(x)
            fixed = Constant<value = float[2] {1.0, 2.0}>()
        }"""
    )
    inputs = {"x": np.arange(1, 4, dtype=np.float32)}
    engine = burnish.build(model, device=device, optimization_level=0)
    for output in engine.run(inputs).values():
        output[...] = 0
    assert inputs["x"].tolist() == [1, 2, 3]
    assert_matches(engine.run(inputs), reference(model, inputs))


def test_threads_share_an_engine(mlp):
    batches = [mlp_inputs(rows=1 + seed % 7, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(mlp.run, batches))
    for outputs, expected in zip(results, references(MLP, batches), strict=True):
        assert_matches(outputs, expected)


def test_a_context_writes_into_bound_arrays(mlp):
    inputs, y = mlp_inputs(), np.zeros((5, 8), np.float32)
    context = mlp.create_context()
    for name, array in (inputs | {"y": y}).items():
        context.bind(name, array)
    assert context.output_shape("y") == (5, 8)
    for _ in range(2):
        inputs["x"] *= 2
        context.enqueue()
        context.synchronize()
        assert_matches({"y": y}, {"y": reference(MLP, inputs)["y"]})
    assert context.output("y") is y
    assert context.output("label").shape == (5,)
    assert context.activation_bytes > 0

    context.unbind("y")
    y[...] = 0
    context.enqueue()
    assert context.output("y").shape == (5, 8)
    assert not y.any()


def test_benchmark_reports_ordered_statistics(mlp):
    result = mlp.benchmark(
        {"x": mlp_inputs(3)["x"]},
        shapes={"offset": (3, 8)},
        warmup_seconds=0,
        seconds=0,
        iterations=25,
    )
    assert result.iterations >= 25
    assert result.throughput > 0
    assert result.shapes == {"x": (3, 32), "offset": (3, 8)}
    ms = result.latency
    assert 0 < ms.min <= ms.median <= ms.p90 <= ms.p95 <= ms.p99 <= ms.max
    parts = result.host_to_device.mean + result.compute.mean + result.device_to_host.mean
    assert ms.mean == pytest.approx(parts)


def test_auto_logs_the_device_that_it_took(caplog):
    with caplog.at_level(logging.INFO, logger="burnish"):
        engine = burnish.build(MLP, optimization_level=0)
    assert engine.device == burnish.available_devices()[:2][-1]
    assert engine.device.partition(":")[0] in caplog.text.lower()


def test_progress_is_reported_and_can_stop_a_build():
    reports = []
    burnish.build(MLP, device="cpu", progress=lambda *report: reports.append(report))
    assert reports
    assert all(phase and done <= total for phase, done, total in reports)

    def stop(*_):
        raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        burnish.build(MLP, device="cpu", progress=stop)


def test_ctrl_c_stops_a_benchmark():
    engine = mlp_engine("cpu")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can run only if the benchmark lets go of the GIL.
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])

    def benchmark_for_an_hour():
        timer.start()
        engine.benchmark(seconds=3600)

    try:
        with pytest.raises(KeyboardInterrupt):
            benchmark_for_an_hour()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_needs_neither_torch_nor_onnx(mlp_file):
    program = """
import sys, numpy, burnish
engine = burnish.build(sys.argv[1], device="cpu")
engine.run({"x": numpy.ones((1, 32), "f"), "offset": numpy.ones((1, 8), "f")})
print(sorted({"torch", "onnx", "ml_dtypes"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program, mlp_file], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"[]\n", b"")
