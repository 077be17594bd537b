"""`burnish.ray` on a local Ray: the Ray Data stage, the docs' examples, and joining a cluster."""

import numpy as np
import onnx
import pytest

import burnish
from doc_pages import run_python
from graphs import assert_matches, reference

ray = pytest.importorskip("ray")
import tritonclient.http as triton  # noqa: E402

import burnish.ray  # noqa: E402
import server  # noqa: E402
from burnish._serve.cluster import place  # noqa: E402
from burnish._serve.source import Source  # noqa: E402
from burnish._serve.stage import Stage  # noqa: E402
from serving import ENCODER, PAD, sentence  # noqa: E402


def columns_of(lengths):
    rows = [sentence(length, seed=seed) for seed, length in enumerate(lengths)]
    return rows, [{name: x[0].tolist() for name, x in row.items()} for row in rows]


def assert_row_is_right(row, inputs):
    outputs = {name: np.asarray(row[name])[None] for name in ("states", "pooled")}
    assert_matches(outputs, reference(ENCODER, inputs))


def test_the_docs_examples_and_a_server_that_joins(device, scratch, monkeypatch):
    """One test, since Ray takes many seconds to start."""
    if ("cuda:0" in burnish.available_devices()) != (device == "cuda"):
        pytest.skip("the examples choose the other device")
    burnish.build(ENCODER, device="cpu").save("encoder.engine")
    inputs, rows = columns_of(range(5, 45))
    rows = [row | {"number": number} for number, row in enumerate(rows)]
    port = server.free_port()
    # Ray changes these, and later tests start processes.
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.setenv(name, "0")
    try:
        names = run_python(
            "serving.md",
            {"rows": rows, **sentence(7)},
            lambda script: script.replace("8000", str(port)),
        )
        assert_matches(
            {"pooled": names["pooled"]}, {"pooled": reference(ENCODER, sentence(7))["pooled"]}
        )
        assert sorted(row["number"] for row in names["results"]) == list(range(len(rows)))
        for row in names["results"]:
            assert_row_is_right(row, inputs[row["number"]])

        address = ray.get_runtime_context().gcs_address
        flags = f"--address {address} --route-prefix /other --name twin --port {port}"
        with (
            server.serving("encoder.engine", flags),
            triton.InferenceServerClient(f"127.0.0.1:{port}/other") as client,
        ):
            result = client.infer("twin", server.triton_inputs(inputs[0]))
            assert_row_is_right({x: result.as_numpy(x)[0] for x in ("states", "pooled")}, inputs[0])
        assert list(ray.serve.status().applications) == ["default"]
    finally:
        ray.serve.shutdown()
        ray.shutdown()


@pytest.mark.parametrize(
    ("gpus", "free", "options", "reserved", "warns"),
    [
        (0, 8, {}, (0.01, None), False),
        (0, 8, {"threads": 2, "replicas": 3}, (2, None), False),
        (0, 6, {"threads": 2, "replicas": 3}, (0.01, None), False),
        (0, 1, {}, (0, None), False),
        (1, 1, {"replicas": 2}, (0.01, 0.01), False),
        (2, 1, {}, (0.01, 1), False),
        (2, 2, {"replicas": 5}, (0.01, 0.33), False),
        (2, 1, {"replicas": 2}, (0.01, 1), True),
        (2, 0.3, {"replicas": 3, "gpu_share": 0.1}, (0.01, 0.1), False),
    ],
)
def test_what_a_replica_reserves(monkeypatch, caplog, gpus, free, options, reserved, warns):
    """The cluster has eight cores. `free` is of its GPUs, or else of those."""
    total = {"CPU": 8, "GPU": gpus}
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": total}])
    monkeypatch.setattr(ray, "cluster_resources", lambda: total)
    monkeypatch.setattr(
        ray, "available_resources", lambda: total | {"GPU" if gpus else "CPU": free}
    )
    given = {"replicas": 1, "threads": None, "gpu_share": None} | options
    _, resources = place("m.engine", device="auto", plugins=(), options={}, **given)
    assert (resources["num_cpus"], resources.get("num_gpus")) == reserved
    assert ("smaller gpu_share" in caplog.text) == warns


@pytest.fixture
def stage(tmp_path):
    onnx.save(ENCODER, tmp_path / "m.onnx")
    return Stage(Source(tmp_path / "m.onnx"), 4, PAD)


def test_dense_columns_of_other_types_give_dense_columns(stage):
    inputs = sentence(6, rows=10)
    columns = stage({"ids": inputs["ids"].astype(np.int32), "mask": inputs["mask"].astype(float)})
    assert_matches({x: columns[x] for x in ("states", "pooled")}, reference(ENCODER, inputs))


def test_a_column_that_cannot_serve_is_named(stage):
    with pytest.raises(burnish.InputError, match=r"no columns \['mask'\]"):
        stage({"ids": np.zeros((2, 3))})
    with pytest.raises(burnish.InputError, match='"ids" is float64, and has a value'):
        stage({"ids": np.full((2, 3), 0.5), "mask": np.ones((2, 3))})
