"""Small models, each shaped like a fault that deployers have met in other runtimes.

A case is in the ONNX backend-test layout. `case.json` says what it checks, the precision to build
at and the tolerance. Expected values come from ONNX Runtime with its optimizations off.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish

DATA = Path(__file__).parents[1] / "data"
CASES = sorted((DATA / "cases").iterdir())
STORED = sorted((DATA / "stored_cases").iterdir())


def read_tensors(folder, kind, ports):
    return {
        port.name: onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{index}.pb"))
        for index, port in enumerate(ports)
    }


def check(engine, case, settings):
    data_sets = sorted(case.glob("test_data_set_*"))
    assert data_sets
    for folder in data_sets:
        outputs = engine.run(read_tensors(folder, "input", engine.inputs))
        for name, expected in read_tensors(folder, "output", engine.outputs).items():
            where = f"{folder.name}, output {name}"
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(
                    outputs[name],
                    expected,
                    settings["rtol"],
                    settings["atol"],
                    err_msg=where,
                    strict=True,
                )
            else:
                np.testing.assert_array_equal(outputs[name], expected, where, strict=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_engine_serves_every_data_set(case, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = json.loads((case / "case.json").read_text())
    engine = burnish.build(
        case / "model.onnx", device=device, precision=settings["precision"], progress=False
    )
    check(engine, case, settings)
    engine.save("case.engine")
    check(burnish.load("case.engine", device=device, tune="error"), case, settings)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_engine_still_serves_its_case(path, device):
    """These stand for the files that users have saved, so they are never built again."""
    case = DATA / "cases" / path.stem
    check(burnish.load(path, device=device), case, json.loads((case / "case.json").read_text()))
