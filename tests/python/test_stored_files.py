"""Engines and a timing cache that an earlier release wrote. The files must never be made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import burnish
from graphs import relative_error

DATA = Path(__file__).parents[1] / "data"
INPUTS = dict(np.load(DATA / "stored_inputs.npz"))


@pytest.mark.parametrize(("name", "rows"), [("stored_plain", 3), ("stored", 2)])
def test_an_engine_still_gives_onnx_runtimes_results(device, name, rows):
    engine = burnish.load(DATA / f"{name}.engine", device=device, tune="never")
    outputs = engine.run({port: array[:rows] for port, array in INPUTS.items()})
    for port in ("scores", "features"):
        assert relative_error(outputs[port], np.load(DATA / f"stored_{port}.npy")[:rows]) < 1e-5


def test_a_quantized_engine_still_computes_its_function(device):
    engine = burnish.load(DATA / "stored_quantized.engine", device=device, tune="never")
    kept = np.load(DATA / "stored_quantized.npz")
    y = engine.run({"x": kept["x"]})["y"]
    assert relative_error(y, kept["quantized"]) < 1e-3 < relative_error(y, kept["exact"]) < 5e-2
    assert (engine.quantization, "x" in engine.calibration) == ("int8", True)
    assert [layer.dtype for layer in engine.layers()].count("int8") >= 2


def test_a_timing_cache_is_still_read_and_loses_no_record(tmp_path, caplog):
    cache = Path(shutil.copy(DATA / "stored.cache", tmp_path))
    burnish.build(DATA / "stored.onnx", device="cpu", precision="fp16", timing_cache=cache)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    before, after = (path.read_bytes() for path in (DATA / "stored.cache", cache))
    outlines = [b"conv float32", b"matmul float32", b"attention float32"]
    assert all(0 < before.count(text) <= after.count(text) for text in outlines)
    assert len(after) > len(before)
