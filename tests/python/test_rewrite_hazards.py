"""Graphs that tempt an optimization into changing a result."""

import numpy as np
import pytest

from graphs import normal, parse, reference
from one_node import assert_close, build, check


def floats(value):
    return np.array(value, np.float32)


def check_exactly(device, model, inputs, **options):
    outputs = build(model, device, **options).run(inputs)
    for name, expected in reference(model, inputs).items():
        np.testing.assert_array_equal(outputs[name], expected)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_positions_stay_exact_in_a_product(device, precision):
    # This is how rotary embeddings are exported.
    model = parse(
        """(int64[n,1] positions) => (float[n,16] y) {
            real = Cast<to = 1>(positions)
            angles = MatMul(real, frequencies)
            y = Cos(angles)
        }""",
        frequencies=floats(2.0 ** -np.arange(16))[None],
    )
    inputs = {"positions": np.array([[3], [2049], [4097], [100001]])}
    check(device, (model, inputs), tolerance=1e-4, precision=precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_table_of_ids_stays_exact(device, precision):
    model = parse(
        "(int64[n] rows) => (float[n] ids) { ids = Gather(table, rows) }",
        table=floats([1, 257, 2049, 40001]),
    )
    check_exactly(device, model, {"rows": np.arange(4)}, precision=precision)


def test_variance_from_two_means_survives_fp16(device):
    # The mean is also an output, so that it is stored.
    model = parse(
        """(float[n,64] x) => (float[n,1] mean, float[n,1] variance) {
            h = MatMul(x, identity)
            mean = ReduceMean(h, last)
            squares = Mul(h, h)
            second = ReduceMean(squares, last)
            first = Mul(mean, mean)
            variance = Sub(second, first)
        }""",
        identity=np.eye(64, dtype=np.float32),
        last=np.array([-1]),
    )
    inputs = {"x": np.round(normal(5, 64) * 4) + 100}
    check(device, (model, inputs), tolerance=1e-3, precision="fp16")


def test_a_dot_product_of_large_activations_survives_fp16(device):
    model = parse(
        """(float[n,16] x) => (float[n,1] total, float[1,16] mean) {
            a = MatMul(x, first)
            b = MatMul(x, second)
            terms = Mul(a, b)
            total = ReduceSum(terms, last)
            mean = ReduceMean(terms, rows)
        }""",
        first=np.eye(16, dtype=np.float32),
        second=np.eye(16, dtype=np.float32)[::-1],
        last=np.array([1]),
        rows=np.array([0]),
    )
    check(device, (model, {"x": np.round(normal(5, 16) * 400)}), precision="fp16")


def test_attention_without_a_softmax_survives_fp16(device):
    model = parse(
        """(float[n,8] q, float[n,8] k, float[n,8] v) => (float[n,8] y) {
            keys = Transpose(k)
            state = MatMul(keys, v)
            y = MatMul(q, state)
        }"""
    )
    inputs = {name: np.round(normal(40, 8, seed=i) * 100) for i, name in enumerate("qkv")}
    check(device, (model, inputs), precision="fp16")


def test_fp16_keeps_the_range_of_a_cast_to_bf16(device):
    model = parse(
        """(float[n] x) => (float[n] y) {
            low = Cast<to = 16>(x)
            y = Cast<to = 1>(low)
        }"""
    )
    check_exactly(device, model, {"x": floats([1, 2.0**20, -(2.0**100)])}, precision="fp16")


MASKINGS = {
    "added": "fill = Where(mask, zero, lowest)\n masked = Add(scaled, fill)",
    "selected": "masked = Where(mask, scaled, lowest)",
    "selected_softly": "masked = Where(mask, scaled, small)",
    "multiplied": "keep = Cast<to = 1>(mask)\n masked = Mul(scaled, keep)",
    "scaled_later": "early = Where(mask, scores, lowest)\n masked = Mul(early, scale)",
    "negated": "early = Where(mask, scores, lowest)\n masked = Sub(zero, early)",
}


@pytest.mark.parametrize("exposed", ["", ", float masked", ", float weights"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_keeps_its_masking(device, masking, exposed):
    model = parse(
        f"""(float[b,2,q,8] x, float[b,2,8,k] keys, float[b,2,k,8] values, bool[m,1,1,n] mask)
            => (float y{exposed}) {{
            scores = MatMul(x, keys)
            scaled = Mul(scores, scale)
            {MASKINGS[masking]}
            weights = Softmax(masked)
            y = MatMul(weights, values)
        }}""",
        scale=floats(0.3),
        zero=floats(0),
        small=floats(-2),
        lowest=floats(np.finfo(np.float32).min),
    )
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    engine = build(model, device)
    holes = np.array([[0, 1, 0, 0, 1, 1], [0] * 6, [1] * 6], bool)[:, None, None]
    inputs = {"x": normal(3, 2, 5, 8), "keys": normal(3, 2, 8, 6), "values": normal(3, 2, 6, 8)}
    # The later masks have sizes that are 1 only at run time.
    for mask in (holes, holes[:1], holes[..., :1]):
        outputs = engine.run({**inputs, "mask": mask})
        for name, expected in reference(model, {**inputs, "mask": mask}).items():
            assert_close(outputs[name], expected)


@pytest.mark.parametrize("exposed", ["mean", "deviation", "variance", "root", "squares"])
def test_a_norm_keeps_the_steps_that_others_read(device, exposed):
    model = parse(
        f"""(float[n,12] x) => (float[n,12] y, float[n,k] {exposed}) {{
            mean = ReduceMean(x, last)
            deviation = Sub(x, mean)
            squares = Pow(deviation, two)
            variance = ReduceMean(squares, last)
            radicand = Add(variance, epsilon)
            root = Sqrt(radicand)
            y = Div(deviation, root)
        }}""",
        last=np.array([-1]),
        two=floats(2),
        epsilon=floats(0.1),
    )
    check(device, (model, {"x": normal(3, 12) + 2}))


@pytest.mark.parametrize("exposed", ["a", "biased", "active", "b"])
def test_folded_and_merged_layers_keep_the_steps_that_others_read(device, exposed):
    model = parse(
        f"""(float[n,12] x) => (float[n,32] y, float[n,8] {exposed}) {{
            a = MatMul(x, w0)
            biased = Add(a, bias)
            scaled = Mul(biased, scale)
            active = Relu(scaled)
            b = MatMul(x, w1)
            c = Sub(bias, b)
            d = MatMul(x, w2)
            e = Relu(d)
            y = Concat<axis = 1>(active, c, e, active)
        }}""",
        bias=normal(8),
        scale=floats([0, -1, 2, 1e-9, 1, 3, -0.5, 1]),
        **{f"w{i}": normal(12, 8, seed=i) for i in range(3)},
    )
    check(device, (model, {"x": normal(3, 12)}))


def test_rounding_by_a_large_constant_is_not_folded_away(device):
    model = parse(
        """(float[n,8] x) => (float[n,8] y) {
            h = MatMul(x, identity)
            raised = Add(h, magic)
            y = Sub(raised, magic)
        }""",
        identity=np.eye(8, dtype=np.float32),
        magic=floats(1.5 * 2**23),
    )
    check_exactly(device, model, {"x": normal(3, 8) * 5})


def test_identities_hold_for_infinities_and_large_integers(device):
    model = parse(
        """(float[n] x, int64[n] i)
            => (float[n] a, float[n] b, float[n] c, int64[n] j, float[n] d) {
            a = Mul(x, zero)
            b = Sub(x, x)
            c = Div(x, x)
            real = Cast<to = 1>(i)
            j = Cast<to = 7>(real)
            low = Cast<to = 10>(x)
            d = Cast<to = 1>(low)
        }""",
        zero=floats(0),
    )
    inputs = {
        "x": floats([np.inf, np.nan, 0, 1.0001]),
        "i": np.array([2**24 + 1, 2**40 + 1, 0, -1]),
    }
    check_exactly(device, model, inputs)
