"""Models of a node or two, typed by the arrays that they are fed."""

import numpy as np
from onnx import helper, numpy_helper

import burnish


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(nodes, feeds, opset=29, dynamic=(), **weights):
    """Every result that no node reads is an output. The first input's `dynamic` axes are free."""
    inputs = [helper.make_tensor_value_info(k, code_of(x.dtype), x.shape) for k, x in feeds.items()]
    for axis in dynamic:
        inputs[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    read = {name for node in nodes for name in node.input}
    results = [name for node in nodes for name in node.output if name not in read]
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def node_model(op, *arrays, opset=29, dynamic=(), constants=0, outputs=("y",), **attributes):
    """The model and its feeds. The last `constants` arrays become weights."""
    named = [(f"x{i}", np.asarray(x)) for i, x in enumerate(arrays)]
    feeds, weights = dict(named[: len(named) - constants]), dict(named[len(named) - constants :])
    node = helper.make_node(op, [name for name, _ in named], outputs, **attributes)
    return model_of([node], feeds, opset, dynamic, **weights), feeds


def run_node(device, op, *arrays, **options):
    model, feeds = node_model(op, *arrays, **options)
    return burnish.build(model, device=device, optimization_level=0).run(feeds)["y"]
