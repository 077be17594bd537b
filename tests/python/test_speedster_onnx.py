"""optimize_model on ONNX files, against ONNX Runtime. This also covers the search itself."""

import json
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest

import burnish
import graphs
from burnish._speedster import search, settings, timing
from burnish._speedster.onnx_subject import OnnxSubject

QUICK = {"optimization_level": 0, "progress": False}
MODEL = graphs.parse(
    """(float[n,32] x, float[n,8] offset) => (float[n,8] y) {
        body = Gemm(x, w1, b1)
        hidden = Relu(body)
        head = MatMul(hidden, w2)
        y = Add(head, offset)
    }""",
    w1=graphs.normal(32, 64) / 6,
    b1=graphs.normal(64),
    w2=graphs.normal(64, 8) / 8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("speedster") / "mlp.onnx"
    onnx.save(MODEL, path)
    return path


@pytest.fixture(autouse=True)
def latencies(monkeypatch):
    """Stands in for the clock, so that a test says which candidate is fastest."""
    table = {"original": 9.0, "fp32": 4.0, "tf32": 3.0, "bf16": 2.0, "fp16": 1.0}
    names = weakref.WeakKeyDictionary()
    build = OnnxSubject.build

    def named_build(self, precision, options):
        assert not names, "the last candidate is still alive"
        built = build(self, precision, options)
        names[built.model] = precision.name
        return built

    def latency(self, model):
        return table[names.get(model, "original")]

    monkeypatch.setattr(OnnxSubject, "build", named_build)
    monkeypatch.setattr(search._Search, "_latency", latency)
    return table


def pairs(count=6):
    return [(tuple(graphs.mlp_inputs(seed=seed).values()), None) for seed in range(count)]


def optimize(path, data=None, device="cpu", **options):
    data = pairs() if data is None else data
    return burnish.optimize_model(path, data, device=device, **(QUICK | options))


def comparison(model):
    (network,) = burnish.optimization_report(model).networks
    return network


def statuses(model):
    return {row.technique: row.status for row in comparison(model).candidates}


def assert_right(model, tolerance=1e-5):
    inputs = graphs.mlp_inputs(rows=3, seed=99)
    expected = graphs.reference(MODEL, inputs)["y"]
    for (actual,) in (model(*inputs.values()), model(**inputs), model(inputs)):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_the_fastest_that_passes_is_returned_with_the_tables(path, device, capsys):
    fast = optimize(path, device=device, metric_drop_ths=0.05)
    network = comparison(fast)
    assert (network.chosen.technique, network.speedup) == ("fp16", 9)
    assert network.chosen.weight_bytes < network.original.weight_bytes
    assert statuses(fast)["tf32"] == ("skipped" if device == "cpu" else "passed")
    assert_right(fast, 5e-3)
    printed = capsys.readouterr().out
    assert printed.strip() == str(burnish.optimization_report(fast))
    for row in ("backend", "latency", "throughput", "model size", "metric drop", "techniques"):
        assert f"\n  {row} " in printed
    assert "ONNX Runtime" in printed
    assert "9.00x" in printed


def test_the_drop_is_speedsters_formula_on_the_held_out_samples(path):
    fast = optimize(path, metric_drop_ths=0.05)
    drops = []
    for (x, offset), _ in pairs()[1:]:
        a, (b,) = graphs.reference(MODEL, {"x": x, "offset": offset})["y"], fast(x, offset)
        drops.append(np.mean(abs(a - b) / (np.maximum(abs(a), abs(b)) + 1e-5)))
    assert comparison(fast).checked_samples == 5
    assert comparison(fast).chosen.metric_drop == pytest.approx(np.mean(drops), rel=0.01)


def test_a_winner_that_was_not_the_last_is_built_again(path, latencies):
    latencies["fp32"] = 0.5
    fast = optimize(path, metric_drop_ths=0.05)
    assert statuses(fast)["fp16"] == "passed"
    assert_right(fast)


@pytest.mark.parametrize(
    ("limit", "status"), [(1e-5, "rejected"), (0, "skipped"), (None, "skipped")]
)
def test_the_threshold_keeps_out_lower_precisions(path, limit, status):
    fast = optimize(path, metric_drop_ths=limit)
    skipped = {"tf32": "skipped", "int8": "skipped"}
    assert statuses(fast) == {"fp32": "passed", "bf16": status, "fp16": status} | skipped
    assert_right(fast)


def test_overflow_is_rejected_at_any_threshold(path):
    data = [((x * 1e6, offset), None) for (x, offset), _ in pairs()]
    fast = optimize(path, data, metric_drop_ths=float("inf"))
    found = statuses(fast)
    assert found["fp16"] == "rejected"
    assert found["bf16"] == found["fp16, overflows lifted"] == "passed"
    assert np.isfinite(fast(*data[0][0])[0]).all()


def test_a_metric_of_nan_never_passes(path):
    same = optimize(path, metric=lambda a, b, label: float("nan"))
    assert comparison(same).chosen == comparison(same).original
    assert comparison(same).candidates[0].reason == "the metric is NaN"


def test_a_metric_function_gets_each_output_and_its_label(path):
    labels = set()

    def largest_error(original, optimized, label):
        labels.add(label)
        return abs(original - optimized).max()

    data = [(inputs, index) for index, (inputs, _) in enumerate(pairs())]
    fast = optimize(path, data, metric=largest_error, metric_drop_ths=1e-4)
    assert comparison(fast).chosen.technique == "fp32"
    assert labels == set(range(6))


def test_accuracy_counts_the_answers_that_rounding_changes(tmp_path):
    weight = np.array([[1, 1.001]], np.float32)  # BF16 cannot tell these apart, and FP16 can.
    model = graphs.parse("(float[n,1] x) => (float[n,2] y) { y = MatMul(x, w) }", w=weight)
    onnx.save(model, tmp_path / "close.onnx")
    data = [((np.full((2, 1), 2**k, np.float32),), np.array([1, 1])) for k in range(5)]
    fast = optimize(tmp_path / "close.onnx", data, metric="accuracy")
    drops = {row.technique: row.metric_drop for row in comparison(fast).candidates}
    assert drops == {"fp32": 0, "tf32": None, "bf16": 1, "fp16": 0, "int8": None}


def test_a_failed_build_gives_its_reason(path):
    same = optimize(path, layer_precisions={"/absent": "fp32"})
    assert statuses(same)["fp32"] == "failed"
    assert "/absent" in comparison(same).candidates[0].reason
    assert_right(same)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, LookupError])
def test_a_progress_callback_stops_the_search(path, stop):
    def progress(*state):
        raise stop

    with pytest.raises(stop):
        optimize(path, progress=progress, optimization_level=1)


@pytest.mark.parametrize(
    ("mode", "status"), [("constrained", "skipped"), ("unconstrained", "passed")]
)
def test_only_an_unconstrained_search_tunes_thoroughly(path, mode, status):
    fast = burnish.optimize_model(path, pairs(), 0, None, mode, device="cpu", progress=False)
    assert statuses(fast)["fp32, level 5 tuning"] == status


def test_repeats_and_endless_data_are_noted(path, capsys):
    def endless():
        while True:
            yield from pairs(1)

    optimize(path, endless())
    printed = capsys.readouterr().out
    assert "Too few distinct samples: 1 among 200" in printed
    assert "Only the first 200" in printed


def test_dynamic_info_bounds_the_engine(path):
    batch = {0: {"name": "batch", "min_val": 2, "opt_val": 4, "max_val": 8}}
    fast = optimize(path, dynamic_info={"inputs": [batch, batch], "outputs": [{0: "batch"}]})
    assert fast.engine.profiles[0]["x"] == ((2, 32), (4, 32), (8, 32))


def test_unused_arguments_are_noted_and_latencies_stored(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ignored = {"ignore_compilers": ["tensor RT", "tvm"], "ignore_compressors": ["sparseml"]}
    optimize(path, store_latencies=True, config_file="prune.yaml", **ignored)
    printed = capsys.readouterr().out
    assert all(f"Note: {name}" in printed for name in (*ignored, "config_file"))
    (file,) = tmp_path.glob("mlp_latencies_*.json")
    stored = {
        row["technique"]: row["latency"] for row in json.loads(file.read_text())["optimizations"]
    }
    assert (stored["original"], stored["fp32"]) == (9, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "is empty"),
        ({"data": 3}, "input_data is a int"),
        ({"data": ["text"]}, "tokenizer="),
        ({"data": [((graphs.normal(5, 32),), 0)]}, r"takes the inputs \['x', 'offset'\]"),
        ({"data": [((graphs.normal(5, 3), graphs.normal(5, 8)), 0)]}, "original model fails"),
        ({"data": [*pairs(1), ((graphs.normal(5, 32),), 0)]}, "samples of input_data differ"),
        ({"metric": "f1"}, "numeric_precision"),
        ({"metric": "accuracy"}, "needs labels"),
        ({"metric": lambda a, b: 0}, "is called as f"),
        ({"metric_drop_ths": float("nan")}, "metric_drop_ths"),
        ({"metric_drop_th": 0.1}, 'did you mean "metric_drop_ths"'),
        ({"optimization_time": "fast"}, "unconstrained"),
        ({"ignore_compilers": ["tensorrt"]}, 'did you mean "tensor_rt"'),
        ({"device": "tpu"}, "gpu:N"),
        ({"store_latencies": "/absent/folder/file.json"}, "existing folder"),
        ({"dynamic_info": [{0: "n"}]}, "must look like"),
        ({"dynamic_info": {"inputs": [{}, {}, {}]}}, "has 3 entries"),
        ({"dynamic_info": {"inputs": [{2: "n"}]}}, "has 2 axes"),
        ({"dynamic_info": {"inputs": [{1: "n"}]}}, "is fixed in mlp.onnx"),
        ({"dynamic_info": {"inputs": [{0: {"name": "n", "max_val": 4}}]}}, "size is 5, outside"),
    ],
)
def test_bad_arguments_are_explained(path, arguments, message):
    with pytest.raises(burnish.InputError, match=message):
        optimize(path, **arguments)


def test_device_names(monkeypatch):
    monkeypatch.setattr(settings, "available_devices", lambda: ["cpu", "cuda:0", "cuda:1"])
    expected = {
        None: "cuda:0",
        "CPU": "cpu",
        "gpu": "cuda:0",
        "gpu:1": "cuda:1",
        "cuda:1": "cuda:1",
    }
    assert {name: settings.device_of(name) for name in expected} == expected
    assert settings.device_of("gpu", home="cuda:1") == "cuda:1"
    with pytest.raises(burnish.DeviceError, match="cuda:2"):
        settings.device_of("gpu:2")


def test_timing_leaves_out_the_warm_up_and_outliers(monkeypatch):
    now, costs = [0.0], iter([1, 1, 1, 1, 0.1, 0.1, 3, 0.1, 0.1, 0.1, 0.1])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def prepare():
        now[0] += 0.01
        return lambda: now.insert(0, now[0] + next(costs))

    assert timing.median_seconds(prepare) == pytest.approx(0.1)


@pytest.mark.parametrize("original", [9.0, 0.1])
def test_an_engine_or_the_original_is_saved_whole(tmp_path, latencies, original):
    latencies["original"] = original
    source = tmp_path / "external.onnx"
    model = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(model, source, save_as_external_data=True, location="weights", size_threshold=0)
    result = optimize(source, metric_drop_ths=0)
    assert (comparison(result).chosen.backend == "Burnish") == (original == 9)
    burnish.save_model(result, tmp_path / "saved")
    source.unlink()
    (tmp_path / "weights").unlink()
    loaded = burnish.load_model(tmp_path / "saved")
    assert_right(loaded)
    assert burnish.optimization_report(loaded) == burnish.optimization_report(result)


def test_saving_replaces_only_the_model_and_only_on_success(path, tmp_path):
    fast = optimize(path, metric_drop_ths=0)
    (tmp_path / "notes.txt").write_text("mine")
    burnish.save_model(fast, tmp_path)
    burnish.save_model(burnish.load_model(tmp_path), tmp_path)
    with pytest.raises(burnish.InputError, match="cannot save a str"):
        burnish.save_model("nonsense", tmp_path)
    with pytest.raises(burnish.InputError, match="cannot save into"):
        burnish.save_model(fast, tmp_path / "notes.txt")
    assert len(list(tmp_path.iterdir())) == 3
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_right(burnish.load_model(tmp_path))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "holds no model"),
        ("{", "damaged"),
        ('{"version": 2}', "upgrade"),
        ('{"version": 1, "kind": "onnx-engine", "device": "cpu", "folder": ".."}', "damaged"),
    ],
)
def test_a_bad_directory_is_explained(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "burnish-model.json").write_text(manifest)
    with pytest.raises(burnish.InputError, match=message):
        burnish.load_model(tmp_path)


def test_it_needs_neither_torch_nor_onnx_runtime(path, tmp_path):
    script = f"""
import sys
sys.modules.update(torch=None, onnxruntime=None, onnx=None)
import numpy as np, burnish
x, offset = np.ones((2, 32), "float32"), np.ones((2, 8), "float32")
fast = burnish.optimize_model({str(path)!r}, [((x, offset), 0)], 0, device="cpu", **{QUICK})
burnish.save_model(fast, {str(tmp_path)!r})
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Burnish FP32 on cpu" in run.stdout
    assert_right(burnish.load_model(tmp_path))
