"""The parts of `burnish.backend` that the node suite does not reach."""

import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import burnish
from burnish import backend
from graphs import MLP, assert_matches, mlp_inputs, normal, parse, reference


def test_inputs_by_position_or_name_and_outputs_by_both(device):
    inputs = mlp_inputs()
    prepared = backend.prepare(MLP, device.upper(), optimization_level=0)
    outputs = prepared.run(list(inputs.values()))
    assert_matches({"y": outputs[0], "label": outputs["label"]}, reference(MLP, inputs))
    np.testing.assert_array_equal(prepared.run(inputs).y, outputs.y)


def test_run_node(device):
    x = normal(2, 3)
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = backend.run_node(node, [x, np.float32(0.25)], device.upper())
    np.testing.assert_array_equal(y, np.minimum(x, 0.25))
    old = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert backend.run_node(old, [x], device.upper(), opset_version=11).y.shape == (1, 2, 3)


def test_empty_inputs_and_unknown_ranks():
    varying = backend.prepare(parse("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }"))
    unranked = backend.prepare(parse("(float[] x) => (float[] y) { y = Neg(x) }"))
    for x in (normal(2, 3), normal(0, 3)):
        np.testing.assert_array_equal(varying.run(x).y, -x, strict=True)
    for x in (normal(4), normal(2, 3), normal(4)):
        np.testing.assert_array_equal(unranked.run(x).y, -x, strict=True)


def test_sequences_change_length_between_calls():
    model = parse("(seq(float[]) s, float[2] x) => (seq(float[]) t) { t = SequenceInsert(s, x) }")
    prepared = backend.prepare(model, optimization_level=0)
    for length in (2, 0, 3, 2):
        items = [normal(size + 1) for size in range(length)]
        (result,) = prepared.run([items, normal(2)])
        for actual, expected in zip(result, [*items, normal(2)], strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_devices():
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == ("cuda:0" in burnish.available_devices())
    assert not backend.supports_device("CUDA:99")
    assert not backend.supports_device("TPU")


def test_mistakes_are_explained():
    with pytest.raises(burnish.InputError, match='"TPU" is not a device'):
        backend.prepare(MLP, "TPU")
    with pytest.raises(burnish.InputError, match=r"takes \['x', 'offset'\], but 1 values"):
        backend.run_model(MLP, [normal(5, 32)], optimization_level=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_runner_takes_the_module():
    tests = onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    tests("test_add_cpu").run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])
