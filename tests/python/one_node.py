"""Models of one node, for comparing an operator with a reference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import burnish
from graphs import reference

MICROSOFT = "com.microsoft"


class Stored:
    """Marks an input as an initializer."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def one_node(op, inputs, outputs=1, *, domain="", opset=23, symbols=None, **attributes):
    """The model and its feeds. `inputs` holds arrays, Stored arrays, and None for a gap.

    `outputs` is a count or a list of positions. `symbols` names the axes of each given size.
    """
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    stored = {name: x.value for name, x in given.items() if isinstance(x, Stored)}
    feeds = {name: np.asarray(x) for name, x in given.items() if name and name not in stored}
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{index}" if index in wanted else "" for index in range(max(wanted) + 1)]
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [(symbols or {}).get(size, size) for size in x.shape],
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        ports,
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in stored.items()],
    )
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def build(model, device, **options):
    return burnish.build(model, device=device, optimization_level=0, progress=False, **options)


def assert_close(actual, expected, tolerance=2e-5):
    """The tolerance is relative to each value, or to the typical one if that is larger."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    typical = min(np.mean(sizes), 10 * np.median(sizes) + 1) if sizes.size else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * typical)


def check(device, case, expected=None, tolerance=2e-5, **options):
    """Runs a model and its feeds. Without a list of expected outputs, ONNX Runtime gives them."""
    model, feeds = case
    expected = reference(model, feeds).values() if expected is None else expected
    outputs = build(model, device, **options).run(feeds)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert_close(actual, np.asarray(wanted), tolerance)
