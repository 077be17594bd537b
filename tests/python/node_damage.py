"""The onnx package's node tests, with one thing wrong in each copy.

Flipped bits seldom give a negative axis or a missing operand, since protobuf's lengths then break.
"""

import copy
from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from node_cases import CASES

INTEGERS = [0, -1, -7, 5, 2**31, 2**40, 2**63 - 1, -(2**63)]
REALS = [0, -1, 1e30, np.inf, np.nan]


def model_of(case, stores_parameters):
    """The suite feeds the scalars and vectors after the first input. An exporter stores them."""
    model = copy.deepcopy(case.model)
    parameters = list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]
    for port, value in parameters if stores_parameters else []:
        if isinstance(value, np.ndarray | np.generic) and value.ndim <= 1 and value.dtype != object:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
            model.graph.input.remove(port)
    for port in model.graph.output:
        port.ClearField("type")
    return model


def intact_models(most):
    """For each operator, up to `most` models that differ in their attributes or operands."""
    forms = defaultdict(dict)
    for case in CASES:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            [node] = case.model.graph.node
            form = (len(node.input), len(node.output), *[(x.name, x.s) for x in node.attribute])
            forms[node.op_type].setdefault(form, case)
    for found in forms.values():
        for form in sorted(found, key=len, reverse=True)[:most]:
            stored, fed = (model_of(found[form], stores) for stores in (True, False))
            yield found[form].name[5:], stored
            if fed != stored:
                yield f"{found[form].name[5:]}, fed", fed


def wrong_lists(values, extremes):
    yield from (values[:-1], [*values, *values[:1]], [])
    for value in extremes:
        yield [value, *values[1:]]
        if len(values) > 1:
            yield from ([*values[:-1], value], [value] * len(values))


def wrong_attributes(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    kind = attribute.type
    values = {
        attribute.INT: lambda: INTEGERS,
        attribute.FLOAT: lambda: map(float, REALS),
        attribute.STRING: lambda: [b"", value[1:], value * 2],
        attribute.INTS: lambda: wrong_lists(value, INTEGERS),
        attribute.FLOATS: lambda: wrong_lists(value, map(float, REALS)),
    }.get(kind, list)()
    return [onnx.helper.make_attribute(attribute.name, x, attr_type=kind) for x in values]


def wrong_weights(weight):
    array = numpy_helper.to_array(weight)
    extremes = INTEGERS if array.dtype.kind == "i" else REALS if array.dtype.kind == "f" else []
    arrays = [array[None]]
    with np.errstate(all="ignore"):
        for values in wrong_lists(array.ravel().tolist(), extremes):
            wrong = np.array(values).astype(array.dtype)
            arrays.append(wrong.reshape(array.shape) if wrong.size == array.size else wrong)
    return [numpy_helper.from_array(x, weight.name) for x in arrays]


def wrong_inputs(port):
    if not port.type.HasField("tensor_type"):
        return []
    tensor = port.type.tensor_type
    shape = [axis.dim_value for axis in tensor.shape.dim]
    shapes = [shape[1:], *wrong_lists(shape, [0, 1, 2**31, "n"])]
    shapes += [[*shape[:1], size, *shape[2:]] for size in (0, 1, 7)]
    forms = [(tensor.elem_type, x) for x in shapes]
    forms += [(code, shape) for code in (onnx.TensorProto.BOOL, onnx.TensorProto.INT4)]
    return [onnx.helper.make_tensor_value_info(port.name, *form) for form in forms]


def damaged_copies(model):
    """Yields a description and a serialized model. `model` is as it was in the end."""
    [node] = model.graph.node
    for items, wrong_forms in (
        (node.attribute, wrong_attributes),
        (model.graph.initializer, wrong_weights),
        (model.graph.input, wrong_inputs),
    ):
        for item in items:
            right = copy.deepcopy(item)
            for number, wrong in enumerate(wrong_forms(right)):
                item.CopyFrom(wrong)
                yield f"{item.name}, form {number}", model.SerializeToString()
            item.CopyFrom(right)
    for place, name in enumerate(node.input):
        node.input[place] = ""
        yield f"no {name}", model.SerializeToString()
        node.input[place] = name
