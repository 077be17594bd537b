import os
import signal
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import pytest

import burnish
import graphs

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--exports",
        type=Path,
        metavar="FOLDER",
        help="keep the exports of the published models here, and reuse those that are there",
    )
    parser.addoption(
        "--minilm",
        type=Path,
        metavar="FOLDER",
        help="read MiniLM's onnx/model.onnx and tokenizer.json from here, and download nothing",
    )


# Tests that run side by side end soonest if the long ones start first and the short ones come last.
ORDER_IN_PARALLEL = {
    "test_doc_examples": -1,
    "test_serve": -1,
    "test_vision_models": -1,
    "test_architectures": -1,
    "test_generation": -1,
    "test_speedster": -1,
    "test_node_suite": 1,
}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: ORDER_IN_PARALLEL.get(item.path.stem, 0))
    if "cuda:0" not in burnish.available_devices():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no NVIDIA GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Runs the test in an empty folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def mlp_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlp") / "mlp.onnx"
    path.write_bytes(graphs.MLP.SerializeToString())
    return path


@pytest.fixture(scope="session")
def mlp(device):
    return graphs.mlp_engine(device)


def pytest_terminal_summary(terminalreporter):
    """Prints how many of the counted ONNX node tests passed on each device."""
    ran, passed = Counter(), Counter()
    for outcome in ("passed", "failed", "xfailed"):
        for report in terminalreporter.stats.get(outcome, []):
            if device := dict(getattr(report, "user_properties", ())).get("counted node test on"):
                ran[device] += 1
                passed[device] += outcome == "passed"
    for device, count in sorted(ran.items()):
        terminalreporter.write_line(
            f"onnx {onnx.__version__} node tests on {device}: {passed[device]} of {count} pass "
            f"({passed[device] / count:.2%})"
        )
