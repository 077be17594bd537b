"""Any byte but 0 is true, as in NumPy. Pillow's masks hold 255, and so do views of OpenCV's."""

import numpy as np
import onnx
import pytest

import burnish
from graphs import assert_matches, normal, parse, reference

# Each reads the masks `a` and `b`, whose rows have c elements.
READERS = {
    "arithmetic": """(bool[4,c] a, bool[4,c] b, float[4,c] x)
        => (float[4,c] kept, int64[4,c] counts, float[4,c] chosen) {
        weights = Cast<to = 1>(a)
        kept = Mul(x, weights)
        ones = Cast<to = 7>(b)
        counts = CumSum(ones, one)
        chosen = Where(a, x, weights)
    }""",
    "logic": """(bool[4,c] a, bool[4,c] b, float[4,c] x)
        => (bool[4,c] both, bool[4,c] one_of, bool[4,c] same, bool[4,c] unset) {
        both = And(a, b)
        one_of = Xor(a, b)
        same = Equal(a, b)
        unset = Not(a)
    }""",
    "moves": """(bool[4,c] a, bool[4,c] b, float[4,c] x) => (float[c,8] turned, float[4,c] set) {
        joined = Concat<axis = 0>(a, b)
        moved = Transpose(joined)
        turned = Cast<to = 1>(moved)
        first = Gather(b, rows)
        places = Unsqueeze(rows, last)
        written = ScatterND(a, places, first)
        set = Cast<to = 1>(written)
    }""",
    "sizes": """(bool[4,c] a, bool[4,c] b, float[4,c] x) => (int64[2,k] found, float[j] kept) {
        found = NonZero(a)
        flat = Reshape(b, all)
        kept = Compress(x, flat)
    }""",
    "branch": """(bool[4,c] a, bool[4,c] b, float[4,c] x) => (float[4,c] y) {
        flat = Reshape(a, all)
        flag = Gather(flat, one)
        y = If(flag) <
            then_branch = yes () => (float[4,c] up) { up = Relu(x) },
            else_branch = no () => (float[4,c] down) { down = Neg(x) }>
    }""",
}
CONSTANTS = {"one": np.array(1), "rows": np.array([3, 1]), "last": np.array([1])}
CONSTANTS["all"] = np.array([-1])


def mask(shape, seed):
    stored = np.random.default_rng(seed).choice(np.uint8([0, 0, 0, 1, 2, 128, 255]), shape)
    stored.flat[1] = 2
    return stored.view(bool)


def plain(array):
    return array.view(np.uint8) != 0 if array.dtype == bool else array


@pytest.mark.parametrize("columns", [7, 64])
@pytest.mark.parametrize("name", READERS)
def test_an_input(device, name, columns):
    text = READERS[name].replace("[4,c]", f"[4,{columns}]").replace("[c,", f"[{columns},")
    model = parse(text, **CONSTANTS)
    inputs = {"a": mask((4, columns), 0), "b": mask((4, columns), 1), "x": normal(4, columns)}
    expected = reference(model, {name: plain(x) for name, x in inputs.items()})
    outputs = burnish.build(model, device=device, optimization_level=0).run(inputs)
    assert_matches({name: plain(x) for name, x in outputs.items()}, expected)


@pytest.mark.parametrize("size", [2, 24, 8192])
def test_a_constant(device, size, scratch):
    a, b, x = mask(size, 0), mask(size, 1), normal(size)
    network = burnish.Network(18)
    source = network.add_input("x", "float32", [size])
    first, second = network.add_constant(a), network.add_constant(b)
    weights = network.add_node("Cast", [first], to=onnx.TensorProto.FLOAT)
    network.add_output("kept", network.add_node("Mul", [source, weights]))
    same = network.add_node("Equal", [first, second])
    network.add_output("chosen", network.add_node("Where", [same, source, weights]))
    expected = {"kept": x * plain(a), "chosen": np.where(plain(a) == plain(b), x, plain(a))}

    engine = burnish.build(network, device=device, optimization_level=0)
    engine.save("m.engine")
    assert_matches(engine.run({"x": x}), expected)
    assert_matches(burnish.load("m.engine", device=device).run({"x": x}), expected)
