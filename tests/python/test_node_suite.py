"""The node tests of the installed onnx package, through `burnish.backend`.

Models, tolerances and the comparison are the suite's own. `node_failures.py` lists the cases that
fail, and a listed case that passes is an error.
"""

import copy
import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

import burnish
import burnish.backend
from node_cases import CASES
from node_failures import KNOWN_FAILURES

REQUIRED_SHARE = 1600 / 1671
REQUIRED_SHARE_AS_EXPORTED = 0.9
OPTIONS = {"optimization_level": 0, "threads": 1}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_random(node):
    is_training_dropout = node.op_type == "Dropout" and len(node.input) == 3
    return is_training_dropout or re.match("Random|Bernoulli|Multinomial", node.op_type)


def is_counted(case):
    """Whether it has only numeric tensors, and no training, ML, image or random operator."""
    graph = case.model.graph
    not_numeric = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
    return all(
        port.type.tensor_type.elem_type not in not_numeric for port in [*graph.input, *graph.output]
    ) and not any(
        node.domain in ("ai.onnx.ml", "ai.onnx.preview.training")
        or node.op_type == "ImageDecoder"
        or is_random(node)
        for node in nodes_of(graph)
    )


def known_failure(case):
    for failure in KNOWN_FAILURES:
        named = re.fullmatch(f"test_({failure.names})", case.name)
        if named and failure.applies:
            return failure
    return None


def as_values(items):
    return [
        numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item
        for item in items
    ]


def compare(case, outputs, expected):
    Runner.assert_similar_outputs(as_values(expected), outputs, case.rtol, case.atol)


def on_each_device(cases):
    for device in ("cpu", "cuda"):
        for case in cases:
            marks = [pytest.mark.gpu] if device == "cuda" else []
            if failure := known_failure(case):
                raises = burnish.UnsupportedError if failure.refused else AssertionError
                marks.append(pytest.mark.xfail(reason=failure.reason, raises=raises, strict=True))
            yield pytest.param(case, device, marks=marks, id=f"{device}-{case.name[5:]}")


@pytest.mark.parametrize(("case", "target"), list(on_each_device(CASES)))
def test_node(case, target, record_property):
    if is_counted(case):
        record_property("counted node test on", target)
    prepared = burnish.backend.prepare(case.model, target.upper(), **OPTIONS)
    for inputs, expected in case.data_sets:
        compare(case, prepared.run(as_values(inputs)), expected)


def test_known_failures_leave_the_required_share():
    counted = [case for case in CASES if is_counted(case)]
    passing = [case for case in counted if not known_failure(case)]
    assert len(counted) >= 1671
    assert len(passing) / len(counted) >= REQUIRED_SHARE


def as_exported(case, inputs):
    """The case as an exporter would write it, and the inputs that remain.

    The suite fixes every size and feeds every parameter. Here each axis has a symbol of its own, so
    that no two are known to be equal, and scalars and vectors after the first input are stored.
    """
    model = copy.deepcopy(case.model)
    feeds, shapes = {}, {}
    for port, value in zip(model.graph.input, map(np.asarray, as_values(inputs)), strict=True):
        if feeds and value.ndim <= 1:
            model.graph.initializer.append(numpy_helper.from_array(value, port.name))
            continue
        feeds[port.name] = value
        shapes[port.name] = tuple(
            tuple(size and change(size) for size in value.shape)
            for change in (lambda _: 1, lambda size: size, lambda size: 4 * size)
        )
        for index, axis in enumerate(port.type.tensor_type.shape.dim):
            if axis.dim_value > 0:
                axis.dim_param = f"{port.name}_{index}"
    return model, feeds, shapes


@pytest.mark.parametrize("part", range(8))
def test_with_varying_sizes_and_stored_parameters(part):
    """An operator may ask for a fixed size, but must never be wrong."""
    usable = [case for case in CASES if is_counted(case) and not known_failure(case)]
    cases = [case for case in usable if "_expanded" not in case.name][part::8]
    passed, wrong = 0, []
    for case in cases:
        inputs, expected = case.data_sets[0]
        model, feeds, shapes = as_exported(case, inputs)
        try:
            prepared = burnish.backend.prepare(model, shapes=shapes, **OPTIONS)
            compare(case, prepared.run(feeds), expected)
            passed += 1
        except burnish.UnsupportedError:
            continue
        except (AssertionError, burnish.Error) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)
    assert passed / len(cases) >= REQUIRED_SHARE_AS_EXPORTED


def test_the_manual_lists_the_operator_table():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operator_docs.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_docs.py"
