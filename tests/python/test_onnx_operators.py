"""ONNX's own node tests. A case may be refused as unsupported, but must never be wrong."""

import copy
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import burnish

LEAST_PASSING = 1120
LEAST_PASSING_WITH_SYMBOLS = 986
GPU_SAMPLE_STEP = 6

# These spell out log(sum(exp(x))) in a narrow type, yet expect the digits that only log1p keeps.
UNATTAINABLE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded")
# This one counts the overhang of ceil_mode as padding. Exported models do not mean that, so ONNX
# Runtime gives its expected values.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# The inputs that decide a shape or a mode. The cases feed them, and exporters store them.
STORED_INPUTS = {
    "ConstantOfShape": {0},
    "Dropout": {2},
    "Expand": {1},
    "Pad": {1, 3},
    "Range": {0, 1, 2},
    "Reshape": {1},
    "Slice": {1, 2, 3, 4},
    "Split": {1},
    "Squeeze": {1},
    "Tile": {1},
    "Unsqueeze": {1},
}


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def with_stored_inputs(case, values):
    """The case's model with those inputs as initializers, and the inputs that remain."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = dict(zip((port.name for port in model.graph.input), values, strict=False))
    for node in model.graph.node:
        stored = {1} if node.op_type.startswith("Reduce") else STORED_INPUTS.get(node.op_type, ())
        for index, name in enumerate(node.input):
            if index in stored and name in feeds:
                array = as_array(feeds.pop(name))
                model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model, feeds


def with_symbolic_shapes(case):
    """The case with a symbol of its own for each input axis, so that no two are known equal."""
    case = copy.copy(case)
    case.model = copy.deepcopy(case.model)
    for port in case.model.graph.input:
        for index, axis in enumerate(port.type.tensor_type.shape.dim):
            if axis.dim_value > 0:
                axis.dim_param = f"{port.name}_{index}"
    return case


def profile(model, feeds):
    """Only a reshape to fixed sizes needs one, since it does not fit the default sizes."""
    node = model.graph.node[0]
    if node.op_type != "Reshape":
        return None
    if not all(axis.dim_param for axis in model.graph.input[0].type.tensor_type.shape.dim):
        return None
    shape = feeds[node.input[0]].shape
    return {node.input[0]: ((1,) * len(shape), shape, (100,) * len(shape))}


def assert_close(actual, expected, case):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    # The expected 16-bit values were rounded after every step, and ours only where stored.
    rtol = max(case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0))
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=case.atol
    )


def check(case, device):
    for values, results in case.data_sets:
        model, feeds = with_stored_inputs(case, values)
        shapes = profile(model, feeds)
        engine = burnish.build(model, device=device, shapes=shapes, optimization_level=0)
        outputs = engine.run({name: as_array(value) for name, value in feeds.items()})
        if case.name == DISPUTED:
            results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        for port, expected in zip(model.graph.output, results, strict=True):
            assert_close(outputs[port.name], as_array(expected), case)


def run_cases(cases, device):
    """The cases that pass. It fails with a list of all that are wrong."""
    passed, wrong = [], []
    for case in cases:
        try:
            check(case, device)
            passed.append(case)
        except burnish.UnsupportedError:
            continue
        except (AssertionError, burnish.Error) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:400]}")
    assert not wrong, "\n".join(wrong)
    return passed


@pytest.fixture(scope="module")
def supported_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    return run_cases([case for case in cases if not UNATTAINABLE.match(case.name)], "cpu")


def test_enough_cases_are_supported(supported_cases):
    assert len(supported_cases) >= LEAST_PASSING


def test_cases_pass_with_sizes_known_only_at_run_time(supported_cases):
    cases = [with_symbolic_shapes(case) for case in supported_cases]
    assert len(run_cases(cases, "cpu")) >= LEAST_PASSING_WITH_SYMBOLS


def test_a_spread_of_cases_passes_on_each_device(device, supported_cases):
    sample = supported_cases[::GPU_SAMPLE_STEP]
    assert len(run_cases(sample, device)) == len(sample)


def test_the_manual_lists_exactly_the_operators_that_pass(supported_cases):
    manual = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    table = manual.split("## Supported")[1].split("##")[0]
    tested = {node.op_type for case in supported_cases for node in case.model.graph.node}
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == tested
