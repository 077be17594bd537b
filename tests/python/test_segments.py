"""Runs that stop for the host: sizes that data sets, branches and loops."""

import functools

import numpy as np
import pytest
import torch

import build_time
import burnish
from graphs import assert_matches, normal, parse, reference

POSITIVE = parse(
    """(float[n] x) => (float[m] kept, float[n] doubled, float total) {
        doubled = Add(x, x)
        above = Greater(x, zero)
        kept = Compress(doubled, above)
        total = ReduceSum<keepdims = 0>(kept)
    }""",
    zero=np.float32(0),
)

RESHAPE = parse(
    """(float[n,6] x, int64[2] shape) => (float[a,b] y) {
        turned = Transpose(x)
        flat = Reshape(turned, shape)
        y = Softmax(flat)
    }"""
)

# Each trip appends a row, so the carried value has a new shape every time.
GROWING = parse(
    """(float[1,8] first, int64 trips) => (float[n,8] rows, float[t,1,8] means) {
        rows, means = Loop<body = step (int64 i, bool go, float[r,8] before)
                                       => (bool on, float[s,8] after, float[1,8] mean) {
            on = Identity(go)
            mean = ReduceMean(before, zero)
            mixed = MatMul(mean, w)
            row = Tanh(mixed)
            after = Concat<axis = 0>(before, row)
        }>(trips, "", first)
    }""",
    w=normal(8, 8),
    zero=np.array([0]),
)

SWAPPING = parse(
    """(float[4] a, float[4] b, float[n] ticks) => (float[4] p, float[4] q) {
        trips = Size(ticks)
        p, q = Loop<body = step (int64 i, bool go, float[4] u, float[4] v)
                                => (bool on, float[4] s, float[4] t) {
            on = Identity(go)
            number = Cast<to = 1>(i)
            s = Identity(v)
            t = Add(u, number)
        }>(trips, "", a, b)
    }"""
)

HALVING = parse(
    """(float[n] x) => (float[n] small, float[t,n] history) {
        small, history = Loop<body = step (int64 i, bool go, float[n] before)
                                          => (bool on, float[n] after, float[n] seen) {
            seen = Identity(before)
            after = Mul(before, half)
            largest = ReduceMax<keepdims = 0>(after)
            on = Greater(largest, half)
        }>("", yes, x)
    }""",
    half=np.float32(0.5),
    yes=np.array(True),
)

MODELS = {
    "positive": (POSITIVE, [{"x": normal(n)} for n in (7, 300, 1)] + [{"x": -np.ones(3, "f")}]),
    "reshape": (
        RESHAPE,
        [{"x": normal(4, 6), "shape": np.array(shape)} for shape in ([3, 8], [-1, 2], [0, 4])],
    ),
    "growing": (GROWING, [{"first": normal(1, 8), "trips": np.array(t)} for t in (3, 80, 1)]),
    "swapping": (
        SWAPPING,
        [{"a": normal(4), "b": normal(4, seed=1), "ticks": normal(n)} for n in (1, 2, 601)],
    ),
    "halving": (HALVING, [{"x": np.abs(normal(99)) * scale} for scale in (1e-3, 1e9, 8)]),
}


@functools.cache
def engine_for(name, device):
    return burnish.build(MODELS[name][0], device=device, optimization_level=1)


def to_numpy(outputs):
    return {name: torch.from_dlpack(value).cpu().numpy() for name, value in outputs.items()}


@pytest.mark.parametrize("name", MODELS)
def test_results_survive_repeats_and_saving(name, device, tmp_path):
    model, batches = MODELS[name]
    engine_for(name, device).save(tmp_path / "model.engine")
    loaded = burnish.load(tmp_path / "model.engine", device=device, tune="error")
    assert loaded.stats.kernels_compiled == 0
    # The second run of a shape captures its graphs, and the third replays them.
    for inputs in 3 * batches:
        expected = reference(model, inputs)
        assert_matches(loaded.run(inputs), expected)
        tensors = {key: torch.from_numpy(value).to(device) for key, value in inputs.items()}
        assert_matches(to_numpy(loaded.run(tensors)), expected)


@pytest.mark.parametrize("name", MODELS)
def test_repeated_runs_take_no_more_memory(name, device):
    context = engine_for(name, device).create_context()
    held = []
    for _ in range(3):
        for inputs in MODELS[name][1]:
            for key, value in inputs.items():
                context.bind(key, value)
            context.enqueue()
            context.synchronize()
        held.append(context.activation_bytes)
    assert held[0] == held[2]


def test_a_size_that_data_sets_is_known_after_the_run(device):
    context = engine_for("positive", device).create_context()
    context.bind("x", np.array([1, -2, 3], np.float32))
    assert (context.output_shape("kept"), context.output_shape("doubled")) == ((-1,), (3,))
    context.enqueue()
    assert torch.from_dlpack(context.output("kept")).tolist() == [2, 6]


def test_such_an_output_may_be_bound_if_it_fits(device):
    context = engine_for("positive", device).create_context()
    kept = np.zeros(4, np.float32)
    context.bind("x", np.array([1, -2, 3], np.float32))
    context.bind("kept", kept[::2])
    context.enqueue()
    context.synchronize()
    assert kept.tolist() == [2, 0, 6, 0]
    context.bind("kept", kept)
    with pytest.raises(burnish.InputError, match=r'"kept" is bound as 4, but these inputs give 2'):
        context.enqueue()


@pytest.mark.parametrize("shape", [[5, 5], [-1, 7], [-3, 8], [2**40, 2**40]])
def test_sizes_that_do_not_fit_are_refused_and_the_engine_goes_on(shape, device):
    engine = engine_for("reshape", device)
    with pytest.raises(burnish.InputError, match="/flat"):
        engine.run({"x": normal(4, 6), "shape": np.array(shape)})
    inputs = MODELS["reshape"][1][0]
    assert_matches(engine.run(inputs), reference(RESHAPE, inputs))


def test_a_loop_of_no_trips_gives_its_operands_and_empty_stacks(device):
    first = normal(1, 8)
    outputs = engine_for("growing", device).run({"first": first, "trips": np.array(0)})
    assert np.array_equal(outputs["rows"], first)
    assert outputs["means"].shape == (0, 1, 8)


def test_the_benchmark_takes_such_outputs(device):
    result = engine_for("positive", device).benchmark({"x": normal(64)}, seconds=0, iterations=3)
    assert result.iterations >= 3


@pytest.mark.gpu
def test_a_counted_loop_can_be_captured_and_a_wait_cannot():
    inputs = MODELS["swapping"][1][1]
    tensors = {key: torch.from_numpy(value).cuda() for key, value in inputs.items()}
    counted, waiting = engine_for("swapping", "cuda"), engine_for("positive", "cuda")
    unused = burnish.build(SWAPPING, device="cuda", optimization_level=0)
    counted.run(tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = counted.run(tensors)
        with pytest.raises(burnish.InputError, match='node "/kept" needs the host'):
            waiting.run({"x": tensors["a"]})
        with pytest.raises(burnish.InputError, match="run once at these shapes"):
            unused.run(tensors)
    tensors["a"] += 1
    graph.replay()
    assert_matches(to_numpy(outputs), reference(SWAPPING, inputs | {"a": inputs["a"] + 1}))


def test_a_deep_chain_builds_and_runs():
    model = build_time.chain(build_time.pointwise, build_time.LARGE)
    expected = x = normal(2, build_time.WIDTH)
    for bias in model.graph.initializer:
        expected = np.tanh(expected + np.frombuffer(bias.raw_data, np.float32))
    (actual,) = burnish.build(model, device="cpu").run({"x": x}).values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
