"""The random operators' distributions. Each bound is about five standard errors wide."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import burnish
from graphs import parse
from single_nodes import code_of, model_of, node_model, run_node

COUNT = 40_000
SLACK = 5 / math.sqrt(COUNT)


def distance_from(cdf, sample):
    """The Kolmogorov-Smirnov statistic."""
    ordered = np.sort(sample.astype(np.float64).ravel())
    return np.abs(cdf(ordered) - np.arange(ordered.size) / ordered.size).max()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal(device, dtype):
    y = run_node(device, "RandomNormal", shape=[COUNT], mean=3.0, scale=2.0, dtype=code_of(dtype))
    assert y.dtype == dtype
    cdf = np.vectorize(lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2)
    assert distance_from(cdf, y) < SLACK / 2


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_uniform_stays_below_its_upper_bound(device, dtype):
    y = run_node(device, "RandomUniformLike", np.zeros(COUNT, dtype), low=-3.0, high=1.0)
    assert y.dtype == dtype
    assert -3 <= y.min() < y.max() < 1
    assert distance_from(lambda x: (x + 3) / 4, y) < SLACK / 2


def test_nodes_runs_and_neighbours_are_independent(device):
    feeds = {"x": np.zeros((2, COUNT // 2), np.float32)}
    nodes = [helper.make_node("RandomNormalLike", ["x"], [name], seed=1.0) for name in "ab"]
    engine = burnish.build(model_of(nodes, feeds, dynamic=(0, 1)), device=device)
    draws = [y.ravel() for _ in range(4) for y in engine.run(feeds).values()]
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], COUNT // 2)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < SLACK
    assert engine.run({"x": np.zeros((3, 1), np.float32)})["a"].shape == (3, 1)


def test_every_reader_sees_the_same_draw(device):
    nodes = [
        helper.make_node("RandomUniform", [], ["u"], shape=[30, 30]),
        helper.make_node("Transpose", ["u"], ["turned"]),
        helper.make_node("Neg", ["u"], ["negated"]),
    ]
    outputs = burnish.build(model_of(nodes, {}), device=device).run({})
    np.testing.assert_array_equal(outputs["turned"].T, -outputs["negated"])


def test_the_seed_decides_the_first_run_on_every_device(device):
    def first(device, seed):
        return run_node(device, "RandomUniform", shape=[50], seed=seed)

    np.testing.assert_array_equal(first(device, 1.0), first("cpu", 1.0))
    assert not np.any(first(device, 1.0) == first(device, 2.0))


def test_bernoulli(device):
    chances = np.float32([0, 0.1, 0.5, 1])
    y = run_node(device, "Bernoulli", np.tile(chances, (COUNT, 1)), dtype=code_of(np.bool_))
    np.testing.assert_allclose(y.mean(0), chances, atol=SLACK / 2)
    assert y[:, 3].all()
    assert not y[:, 0].any()


def test_multinomial(device):
    logits = np.float32([[-np.inf, 1000, 1001, -np.inf], [0, 1, 2, 3]])
    y = run_node(device, "Multinomial", logits, sample_size=COUNT, dynamic=(0, 1))
    assert y.dtype == np.int32
    assert set(y[0]) == {1, 2}
    for row, samples in zip(logits, y, strict=True):
        weights = np.exp(row - row.max())
        shares = np.bincount(samples, minlength=4) / COUNT
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=SLACK / 2)


def test_dropout_follows_its_training_input(device):
    x = np.full(COUNT, 3, np.float32)
    model, feeds = node_model("Dropout", x, np.float32(0.25), True, outputs=("y", "mask"), seed=4)
    engine = burnish.build(model, device=device)
    y, mask = engine.run(feeds).values()
    np.testing.assert_allclose(y, mask * 4.0, rtol=1e-6)
    assert abs(mask.mean() - 0.75) < SLACK / 2
    y, mask = engine.run(feeds | {"x2": np.array(False)}).values()
    assert mask.all()
    np.testing.assert_array_equal(y, x)


def test_each_trip_of_a_loop_draws_anew(device):
    model = parse(
        """(int64 trips) => (float[n,8] y) {
            y = Loop<body = trip (int64 i, bool go) => (bool again, float[8] drawn) {
                again = Identity(go)
                drawn = RandomUniform<shape = [8]>()
            }>(trips, "")
        }"""
    )
    y = burnish.build(model, device=device).run({"trips": np.array(5)})["y"]
    assert np.unique(y).size == 40
