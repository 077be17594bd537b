"""Small ONNX models, and ONNX Runtime as the reference for every model."""

import functools

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import burnish

# TF32 keeps as many bits as FP16, and BF16 three fewer.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def parse(text, **weights):
    """A model from ONNX's text syntax. Each node is named "/" and then its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> model {text}')
    for node in model.graph.node:
        node.name = f"/{node.output[0]}"
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


MLP = parse(
    """(float[n,32] x, float[n,8] offset) => (float[n,8] y, int64[n] label) {
        body = Gemm(x, w1, b1)
        hidden = Relu(body)
        head = MatMul(hidden, w2)
        y = Add(head, offset)
        largest = ReduceMax<keepdims = 0>(offset, columns)
        label = Cast<to = 7>(largest)
    }""",
    w1=normal(32, 64) / 6,
    b1=normal(64),
    w2=normal(64, 8) / 8,
    columns=np.array([1]),
)

CONV = parse(
    """(float[n,3,h,w] image) => (float[n,8,h,w] features) {
        conv = Conv<pads = [1, 1, 1, 1]>(image, kernel, bias)
        features = Relu(conv)
    }""",
    kernel=normal(8, 3, 3, 3) / 5,
    bias=normal(8),
)


def mlp_inputs(rows=5, seed=0):
    return {"x": normal(rows, 32, seed=seed), "offset": normal(rows, 8, seed=seed)}


@functools.cache
def mlp_engine(device):
    return burnish.build(MLP, device=device, optimization_level=1)


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def references(model, batches):
    session = reference_session(model)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, inputs), strict=True)) for inputs in batches]


def reference(model, inputs):
    return references(model, [inputs])[0]


def relative_error(actual, expected):
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def assert_matches(outputs, expected, precision="fp32"):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        assert outputs[name].dtype == value.dtype, name
        assert relative_error(outputs[name], value) <= TOLERANCES[precision], name


def worst_error(engine, batches, expected):
    """The largest relative L2 error over every output of every batch. NaN if any is NaN."""
    errors = []
    for inputs, wanted in zip(batches, expected, strict=True):
        outputs = engine.run(inputs)
        errors += [relative_error(outputs[name], value) for name, value in wanted.items()]
    return float(np.max(errors))
