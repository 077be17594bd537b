"""Shapes, axes and steps as inputs, and empty tensors. One engine takes each case's every run."""

import itertools

import numpy as np
import onnx.parser
import pytest

import burnish
from graphs import normal, references

FAR = 2**63 - 1


def parse(inputs, body, opset=20, **weights):
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in weights.items())
    return model


def ints(**lists):
    return " ".join(f"{name} = Constant<value_ints={values}>()" for name, values in lists.items())


def feed(model, values):
    """A tuple stands for random floats of that shape."""
    inputs = {}
    for port, value in zip(model.graph.input, values, strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        inputs[port.name] = normal(*value) if isinstance(value, tuple) else np.array(value, dtype)
    return inputs


def check(device, model, runs, expected=None):
    batches = [feed(model, values) for values in runs]
    engine = burnish.build(model, device=device, optimization_level=0)
    if expected:
        wanted = [np.asarray(expected(*inputs.values())) for inputs in batches]
    else:
        wanted = [outputs["y"] for outputs in references(model, batches)]
    for values, inputs, want in zip(runs, batches, wanted, strict=True):
        got = engine.run(inputs)["y"]
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=str(values), strict=True)
    return engine


CUBES = [(2, 3, 4), (1, 5, 1)]
PADS = [[0, 1, 2, 0], [1, 0, 0, 2], [0, 0, 0, 0]]
BOUNDS = [-FAR - 1, -9, -2, 0, 1, 4, FAR - 1]

RUN_TIME = {
    "reshape": (
        "float[a,b,c] x, int64[3] s",
        "y = Reshape(x, s)",
        [[(2, 3, 4), s] for s in ([4, 3, 2], [0, -1, 2], [-1, 0, 0], [1, 24, -1])],
    ),
    "reshape_allows_zero": (
        "float[a,b] x, int64[2] s",
        "y = Reshape<allowzero=1>(x, s)",
        [[(3, 0), [0, 7]], [(3, 4), [-1, 2]]],
    ),
    "reshape_one_of_three": (
        "float[a,b] x, int64[1] k",
        ints(rest=[-1]) + " a = Shape<end=1>(x) s = Concat<axis=0>(a, k, rest) y = Reshape(x, s)",
        [[(3, 12), [k]] for k in (0, 1, 4)],
    ),
    "expand": (
        "float[a,1] x, int64[3] s",
        "y = Expand(x, s)",
        [[(3, 1), [2, 1, 4]], [(1, 1), [1, 5, 0]], [(1, 1), [2, 0, 2]], [(0, 1), [2, 1, 2]]],
    ),
    "constant_of_shape": (
        "int64[2] s",
        "y = ConstantOfShape<value=int32[1]{7}>(s)",
        [[[2, 3]], [[0, 3]]],
    ),
    "tile": (
        "float[a,3] x, int64[2] r",
        "y = Tile(x, r)",
        [[(2, 3), [2, 3]], [(1, 3), [0, 1]], [(0, 3), [2, 2]]],
    ),
    "range": (
        "int32 a, int32 b, int32 d",
        "y = Range(a, b, d)",
        [[0, 7, 2], [7, 0, -3], [3, 3, 1], [3, 2, 5], [-4, -3, -2], [-5, 1, 6]],
    ),
    "range_of_floats": (
        "float a, float b, float d",
        "y = Range(a, b, d)",
        [[0, 1, 0.25], [2, -1, -0.75], [1, 0, 0.5]],
    ),
    "slice": (
        "float[a,b] x, int64[1] s, int64[1] e, int64[1] axes, int64[1] p",
        "y = Slice(x, s, e, axes, p)",
        [
            [(4, 5), [s], [e], [axis], [p]]
            for s, e, axis, p in itertools.product(BOUNDS, BOUNDS, [0, -1], [1, 3, -1, -2])
        ],
    ),
    "slice_with_fixed_steps": (
        "float[a,b] x, int64[2] s, int64[2] e",
        ints(axes=[1, 0], p=[-2, 2]) + " y = Slice(x, s, e, axes, p)",
        [[(4, 5), [s, e], [e, s]] for s, e in itertools.product(BOUNDS, BOUNDS)],
    ),
    "pad": (
        "float[a,b,c] x, int64[4] p, float v, int64[2] axes",
        "y = Pad(x, p, v, axes)",
        [[(2, 3, 4), p, 1.5, axes] for p in [*PADS, [-1, 2, 1, -1]] for axes in ([0, 1], [-1, 1])],
    ),
    **{
        f"pad_{mode}": (
            "float[a,b] x, int64[4] p",
            f'y = Pad<mode="{mode}">(x, p)',
            [[(3, 4), p] for p in PADS],
        )
        for mode in ("edge", "reflect", "wrap")
    },
    "split": (
        "float[a,3] x, int64[3] s",
        "a, b, c = Split(x, s) y = Concat<axis=0>(c, a, b)",
        [[(5, 3), [1, 2, 2]], [(5, 3), [0, 5, 0]], [(0, 3), [0, 0, 0]]],
    ),
    "squeeze": (
        "float[a,b,c,d] x, int64[2] axes",
        "y = Squeeze(x, axes)",
        [[(1, 3, 1, 2), [2, 0]], [(4, 1, 2, 1), [-1, 1]], [(1, 1, 1, 5), [0, 1]]],
    ),
    "unsqueeze": (
        "float[a,b] x, int64[2] axes",
        "y = Unsqueeze(x, axes)",
        [[(2, 3), list(axes)] for axes in itertools.permutations([0, 1, -2, 3], 2)],
    ),
    "one_hot": (
        "int64[a] i, int64 depth, float[2] v",
        "y = OneHot<axis=0>(i, depth, v)",
        [[[0, -1, 3, -5, 2], depth, [2, 5]] for depth in (1, 3, 5)],
    ),
    "reverse_sequence": (
        "float[a,b,2] x, int64[a] n",
        "y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)",
        [[(3, 4, 2), [4, 1, 3]], [(1, 2, 2), [2]]],
    ),
    "triangle": (
        "float[a,b] x, int64 k",
        "y = Trilu<upper=0>(x, k)",
        [[(3, 4), k] for k in (-9, -1, 0, 2, 9)],
    ),
    "arg_min_of_ties": (
        "int32[a,b] x",
        "y = ArgMin<axis=1, select_last_index=1>(x)",
        [[[[2, 1, 1], [0, 3, 0]]], [[[4]]]],
    ),
    **{
        f"{op}_keepdims_{keep}": (
            "float[a,b,c] x, int64[2] axes",
            f"y = Reduce{op}<keepdims={keep}>(x, axes)",
            [[shape, axes] for shape in CUBES for axes in ([0, 1], [-1, 0], [1, 2])],
        )
        for op, keep in [("Sum", 0), ("Mean", 1), ("Max", 1), ("LogSumExp", 0)]
    },
}


@pytest.mark.parametrize("name", RUN_TIME)
def test_run_time_arguments_match_onnx_runtime(name, device):
    inputs, body, runs = RUN_TIME[name]
    check(device, parse(inputs, body), runs)


def attend(q, k, v):
    weights = np.exp(q @ k.swapaxes(1, 2))
    return weights / weights.sum(-1, keepdims=True) @ v


EMPTY = {
    "broadcast": (
        "float[a,2] p, float[b,2] q, float[c,1] r",
        "s = Add(p, q) t = Mul(s, r) y = Sub(t, p)",
        [
            [(a, 2), (b, 2), (c, 1)]
            for size in (0, 3)
            for a, b, c in itertools.product([1, size], repeat=3)
        ],
        lambda p, q, r: (p + q) * r - p,
    ),
    "sum": (
        "float[a,b] x",
        ints(axes=[0]) + " y = ReduceSum(x, axes)",
        [[(0, 3)], [(3, 0)], [(0, 0)], [(2, 3)]],
        lambda x: x.sum(0, keepdims=True),
    ),
    "maximum": (
        "float[a,b] x",
        "y = ReduceMax<keepdims=0>(x)",
        [[(0, 3)], [(2, 3)]],
        lambda x: x.max(initial=-np.inf),
    ),
    "softmax": (
        "float[a,b] x",
        "y = Softmax(x)",
        [[(0, 3)], [(3, 0)], [(2, 3)]],
        lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    ),
    "product": (
        "float[m,k] a, float[k,n] b, float[n] c",
        "y = Gemm(a, b, c)",
        [[(m, k), (k, n), (n,)] for m, k, n in itertools.product([0, 3], repeat=3)],
        lambda a, b, c: a @ b + c,
    ),
    "attention": (
        "float[b,m,8] q, float[b,n,8] k, float[b,n,8] v",
        "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v)",
        [[(b, m, 8), (b, n, 8), (b, n, 8)] for b, m, n in itertools.product([0, 2], repeat=3)],
        attend,
    ),
    "concat": (
        "float[2,a] p, float[2,b] q",
        "e = Exp(p) j = Concat<axis=1>(e, q, p) y = Relu(j)",
        [[(2, a), (2, b)] for a, b in itertools.product([0, 3], repeat=2)],
        lambda p, q: np.concatenate([np.exp(p), q, p], 1).clip(0),
    ),
    "pad_of_flattened": (
        "float[a,b] x",
        ints(s=[-1], p=[1, 2]) + " t = Transpose(x) f = Reshape(t, s) y = Pad(f, p)",
        [[(0, 3)], [(3, 0)], [(2, 3)]],
        lambda x: np.pad(x.T.ravel(), (1, 2)),
    ),
    "heads": (
        "float[a,b,6] x",
        ints(h=[2, -1]) + " l = Shape<end=2>(x) s = Concat<axis=0>(l, h) y = Reshape(x, s)",
        [[(0, 3, 6)], [(3, 0, 6)], [(2, 3, 6)]],
        lambda x: x.reshape(*x.shape[:2], 2, 3),
    ),
    "all_but_the_first": (
        "float[a] x",
        ints(s=[1], e=[FAR]) + " y = Slice(x, s, e)",
        [[(0,)], [(1,)], [(3,)]],
        lambda x: x[1:],
    ),
    "gather": (
        "float[a,2] x, int64[b] i",
        "y = Gather(x, i)",
        [[(0, 2), []], [(3, 2), []], [(3, 2), [-1, 0]]],
        lambda x, i: x[i],
    ),
    "is_empty": (
        "float[a,b] x",
        "n = Size(x) z = Constant<value_int=0>() y = Equal(n, z)",
        [[(0, 3)], [(1, 1)]],
        lambda x: x.size == 0,
    ),
}


@pytest.mark.parametrize("name", EMPTY)
def test_an_axis_without_a_profile_may_be_empty(name, device):
    inputs, body, runs, expected = EMPTY[name]
    check(device, parse(inputs, body), runs, expected)


def test_known_sizes_stay_formulas_beside_one_that_data_sets():
    model = parse(
        "float[n,1] x, int64[1] k",
        ints(keep=[-1], one=[1])
        + " n = Shape<end=1>(x) s = Concat<axis=0>(n, k) e = Equal(s, keep)"
        " t = Where(e, one, s) y = Expand(x, t)",
    )
    engine = check("cpu", model, [[(2, 1), [3]], [(2, 1), [-1]]])
    assert engine.outputs[0].axes[0] == "n"


def test_the_last_element_of_an_axis_has_a_fixed_size():
    model = parse("float[n] x", ints(s=[-1], e=[FAR]) + " y = Slice(x, s, e)")
    engine = check("cpu", model, [[(3,)]])
    assert engine.outputs[0].shape == (1,)
    with pytest.raises(burnish.InputError, match=r"1 <= n.*\n.*--shape"):
        engine.run({"x": normal(0)})
    engine = burnish.build(model, device="cpu", shapes={"x": ((0,), (2,), (9,))})
    assert engine.run({"x": normal(0)})["y"].shape == (0,)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("reshape", [(2, 3, 4), [5, -1, 1]]),
        ("reshape", [(2, 3, 4), [-1, -1, 1]]),
        ("reshape", [(2, 3, 4), [-2, -3, 4]]),
        ("expand", [(3, 1), [1, 2, 1]]),
        ("tile", [(2, 3), [-1, 1]]),
        ("range", [0, 5, 0]),
        ("slice", [(4, 5), [0], [2], [0], [0]]),
        ("slice", [(4, 5), [0], [2], [2], [1]]),
        ("pad", [(2, 3, 4), [-2, 0, -1, 0], 0, [0, 1]]),
        ("pad_edge", [(0, 4), [1, 0, 0, 0]]),
        ("split", [(5, 3), [1, 2, 3]]),
        ("squeeze", [(1, 3, 1, 2), [0, 1]]),
        ("unsqueeze", [(2, 3), [1, -3]]),
        ("Sum_keepdims_0", [(2, 3, 4), [0, 3]]),
    ],
)
def test_bad_run_time_arguments_name_their_node(name, values):
    model = parse(*RUN_TIME[name][:2])
    engine = burnish.build(model, device="cpu")
    with pytest.raises(burnish.InputError, match=r'node "[ay]"'):
        engine.run(feed(model, values))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("range", [0, 5, 0], "a step of 0"),
        ("slice", [(4, 5), [0], [2], [0], [0]], "a step of 0"),
        ("slice", [(4, 5), [0], [2], [2], [1]], "an axis that is out of range"),
        ("unsqueeze", [(2, 3), [1, -3]], "listed twice"),
    ],
)
def test_bad_run_time_axes_and_steps_are_explained(name, values, words):
    model = parse(*RUN_TIME[name][:2])
    with pytest.raises(burnish.InputError, match=words):
        burnish.build(model, device="cpu").run(feed(model, values))


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        (ints(a=[1]) + "e = Add(p, a) y = Slice(x, p, e, a)", [2], [2, 0]),
        ("y = Pad(x, p)", [1, 0, 0, 2], [1, 0]),
        ("a, y = Split(x, p)", [1, 2], [3]),
    ],
)
def test_a_list_of_any_length_must_have_the_one_that_its_node_needs(body, good, bad):
    model = parse("float[3,4] x, int64[k] p", body)
    engine = check("cpu", model, [[(3, 4), good]])
    with pytest.raises(burnish.InputError):
        engine.run(feed(model, [(3, 4), bad]))


@pytest.mark.parametrize("width", [1, 3])
def test_a_window_at_a_run_time_position(width, device):
    body = ints(k=[width]) + "e = Add(s, k) y = Slice(x, s, e)"
    runs = [[(n,), [start]] for n in (0, 2, 5) for start in range(-7, 7)]
    check(device, parse("float[n] x, int64[1] s", body), runs)


@pytest.mark.parametrize("rows", ["n", "0"])
def test_the_mean_of_nothing_is_zero(rows, device):
    """PyTorch exports EmbeddingBag so, and an empty bag gives zeros."""
    model = parse(f"float[{rows},4] x", ints(a=[0]) + "y = ReduceMean(x, a)")
    check(device, model, [[(0, 4)]], lambda _: np.zeros((1, 4), np.float32))


def test_a_broadcast_size_does_not_grow_along_a_chain():
    def size_after(count):
        steps = " ".join(f"t{i + 1} = Add(t{i}, {'qrp'[i % 3]})" for i in range(count))
        body = f"t0 = Neg(p) {steps} y = Neg(t{count})"
        model = parse("float[a] p, float[b] q, float[c] r", body)
        return burnish.build(model, device="cpu").outputs[0].axes

    assert size_after(2) == size_after(60)


@pytest.mark.parametrize("step", [1, -1, 2])
def test_constant_slices_of_an_axis_that_may_be_empty(step):
    for start, end in itertools.product([-FAR - 1, -2, 0, 1, FAR - 1], repeat=2):
        model = parse(
            "float[n] x", ints(s=[start], e=[end], a=[0], p=[step]) + "y = Slice(x, s, e, a, p)"
        )
        engine = burnish.build(model, device="cpu", shapes={"x": ((0,), (2,), (9,))})
        batches = [{"x": normal(n)} for n in range(4)]
        for inputs, wanted in zip(batches, references(model, batches), strict=True):
            np.testing.assert_array_equal(engine.run(inputs)["y"], wanted["y"], strict=True)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Reshape<shape=[0, 2, -1]>(x)", lambda x: x.reshape(3, 2, 2)),
        ("y = Concat(x, x)", lambda x: np.concatenate([x, x], 1)),
        ("y = Pad<paddings=[1, 0, 0, 2]>(x)", lambda x: np.pad(x, [(1, 0), (0, 2)])),
        (
            "n = Constant<value=float{2}>() a = Constant<value=float{1}>() y = Tile(x, n, a)",
            lambda x: np.tile(x, (1, 2)),
        ),
        ("s = Constant<value=float[2]{1, 3}>() a, y = Split<axis=1>(x, s)", lambda x: x[:, 1:]),
        ("y = Hardmax<axis=0>(x)", lambda x: (x == x.max()).astype(np.float32)),
    ],
)
def test_forms_of_the_first_opset(body, expected):
    check("cpu", parse("float[n,4] x", body, opset=1), [[(3, 4)]], expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_arg_max_finds_its_maximum_at_every_precision(precision, device):
    body = "p = MatMul(x, w) t = Tanh(p) s = Mul(t, p) y = ArgMax<axis=1, keepdims=0>(s)"
    model = parse("float[n,300] x", body, w=np.eye(300, dtype=np.float32))
    engine = burnish.build(model, device=device, precision=precision, optimization_level=0)
    x = normal(40, 300) / 8
    x[np.arange(40), np.arange(40) * 7] += 1.7
    assert engine.run({"x": x})["y"].tolist() == list(range(0, 280, 7))


def test_attention_after_an_unpadded_convolution_copies_nothing():
    """The length is a formula that could be negative, and one projection has no bias."""
    body = (
        ints(zero=[0], axis=[1])
        + """ c = Conv<strides=[5]>(x, f) t = Transpose<perm=[0,2,1]>(c)
        a = MatMul(t, wq) q = Add(a, bias) k = MatMul(t, wk) v = MatMul(t, wv)
        n = Shape<start=1, end=2>(t) first = Slice(k, zero, n, axis)
        kt = Transpose<perm=[0,2,1]>(first) s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, v)"""
    )
    weights = {name: normal(32, 32, seed=i) / 16 for i, name in enumerate(["wq", "wk", "wv"])}
    model = parse("float[b,1,w] x", body, f=normal(32, 1, 20) / 4, bias=normal(32), **weights)
    kinds = [layer.kind for layer in check("cpu", model, [[(2, 1, 63)]]).layers()]
    assert kinds[kinds.index("conv") :][:3] == ["conv", "matmul", "attention"]
