"""Borrowing and copying a network's constants, the memory budget, and refitting."""

import gc
import logging
import weakref

import numpy as np
import pytest

import burnish

WORDS, WIDTH = 512, 256
MATRIX_BYTES = 4 * WIDTH * WIDTH
TOKENS = np.arange(0, WORDS, 61)


def random_weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"table": (WORDS, WIDTH), "q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "bias": (WIDTH,)}
    return {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}


def on_device(weights, device):
    if device == "cpu":
        return {name: array.copy() for name, array in weights.items()}
    import torch

    return {name: torch.from_numpy(array).cuda() for name, array in weights.items()}


def language_model(weights, scale=0.5):
    """Two sibling layers between an embedding and the output layer that is tied to it."""
    network = burnish.Network(23)

    def linear(x, name):
        return network.add_node("MatMul", [x, network.add_node("Transpose", [weights[name]])])

    x = network.add_node("Gather", [weights["table"], network.add_input("tokens", "int64", ["n"])])
    q, k = (network.add_node("Relu", [linear(x, name)]) for name in "qk")
    halves = [network.add_node("Softmax", [half]) for half in (q, k)]
    hidden = network.add_node("Add", [network.add_node("Add", halves), weights["bias"]])
    network.add_output("y", network.add_node("Mul", [linear(hidden, "table"), np.float32(scale)]))
    return network


def expect_results(engine, weights, scale=0.5, tolerance=1e-5):
    x = weights["table"][TOKENS]
    powers = [np.exp(np.maximum(x @ weights[name].T, 0)) for name in "qk"]
    hidden = sum(power / power.sum(-1, keepdims=True) for power in powers) + weights["bias"]
    actual = engine.run({"tokens": TOKENS})["y"]
    np.testing.assert_allclose(actual, hidden @ weights["table"].T * scale, atol=tolerance)


def build(network, device, **options):
    return burnish.build(network, device=device, **{"optimization_level": 0, **options})


def reloaded(engine, folder):
    engine.save(folder / "engine")
    loaded = burnish.load(folder / "engine", device=engine.device, tune="error")
    assert (loaded.stats.tactics_timed, loaded.stats.kernels_compiled) == (0, 0)
    return loaded


def test_a_borrowed_weight_is_read_where_it_lies(device, tmp_path):
    weights = random_weights()
    lent = on_device(weights, device)
    engine = build(language_model(lent), device, weights="borrow")
    # The CPU multiplies from panels of its own, so there only the embedding is borrowed.
    assert engine.stats.borrowed_bytes == (2 if device == "cpu" else 4) * MATRIX_BYTES
    expect_results(engine, weights)
    expect_results(reloaded(engine, tmp_path), weights)

    lent["table"] *= 0
    assert np.ptp(engine.run({"tokens": TOKENS})["y"], axis=0).max() < 1e-6


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("lender", ["host", "device"])
def test_a_copy_neither_reads_nor_holds_the_callers_memory(device, lender, precision, tmp_path):
    weights = random_weights()
    lent = on_device(weights, device if lender == "device" else "cpu")
    engine = build(language_model(lent), device, weights="copy", precision=precision)
    assert engine.stats.borrowed_bytes == 0
    references = [weakref.ref(array) for array in lent.values()]
    while lent:
        lent.popitem()[1][...] = np.nan
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    tolerance = 2e-3 if precision else 1e-5
    expect_results(engine, weights, tolerance=tolerance)
    expect_results(reloaded(engine, tmp_path), weights, tolerance=tolerance)


def test_the_default_copies_if_there_is_room_and_says_which(device, caplog):
    table = np.random.default_rng(0).random((8192, 64), "f4")
    network = burnish.Network(23)
    tokens = network.add_input("tokens", "int64", ["n"])
    lent = on_device({"table": table}, device)["table"]
    network.add_output("y", network.add_node("Gather", [lent, tokens]))
    for budget, verb, borrowed in ((0, "copying", 0), (3 << 20, "borrowing", table.nbytes)):
        caplog.clear()
        with caplog.at_level(logging.INFO, "burnish"):
            engine = build(network, device, memory_budget=budget)
        assert engine.stats.borrowed_bytes == borrowed
        assert f"{verb} 2.00 MiB of weights" in caplog.text
        np.testing.assert_array_equal(engine.run({"tokens": TOKENS})["y"], table[TOKENS])


VIEWS = {
    "transposed": lambda x: x.T,
    "rows": lambda x: x[64:],
    "columns": lambda x: x[:, 32:160],
    "stepped": lambda x: x[::2, 1::3],
    "unaligned": lambda x: x.reshape(-1)[1 : 1 + 96 * 96].reshape(96, 96),
}


@pytest.mark.parametrize("policy", ["copy", "borrow"])
def test_constants_with_any_strides_and_views_of_them(device, policy, tmp_path):
    whole = np.random.default_rng(1).random((192, 384), "f4")
    lent = on_device({"whole": whole}, device)["whole"]
    network = burnish.Network(23)
    one = network.add_input("one", "float32", [1])
    expected = {}
    for name, view in VIEWS.items():
        given = network.add_constant(view(lent))
        turned = network.add_node("Transpose", [given])
        bounds = [np.array([each]) for each in (-2, 0, 0, -1)]
        results = {
            name: (given, view(whole)),
            f"{name} sliced": (
                network.add_node("Slice", [turned, *bounds]),
                view(whole).T[-2:0:-1],
            ),
            f"{name} flat": (
                network.add_node("Reshape", [turned, np.array([2, -1])]),
                view(whole).T.reshape(2, -1),
            ),
            f"{name} joined": (
                network.add_node("Concat", [turned, turned], axis=1),
                np.concatenate([view(whole).T] * 2, 1),
            ),
        }
        for output, (value, array) in results.items():
            network.add_output(output, network.add_node("Mul", [value, one]))
            expected[output] = array
    engine = build(network, device, weights=policy)
    if policy == "copy":
        lent *= 0
    for each in (engine, reloaded(engine, tmp_path)):
        for name, actual in each.run({"one": np.ones(1, "f4")}).items():
            np.testing.assert_array_equal(actual, expected[name], name)


def test_a_copied_convolution_is_saved_from_the_engines_own_layout(device, tmp_path):
    random = np.random.default_rng(2)
    lent = on_device({"w": random.normal(0, 0.1, (44, 16, 3, 3)).astype("f4")}, device)
    network = burnish.Network(23)
    x = network.add_input("x", "float32", [1, 32, 5, 5])
    network.add_output("y", network.add_node("Conv", [x, lent["w"]], group=2))
    build(network, device, weights="borrow", timing_cache=tmp_path / "cache").save(tmp_path / "a")
    engine = build(network, device, weights="copy", timing_cache=tmp_path / "cache")
    lent["w"] *= 0
    inputs = {"x": random.random((1, 32, 5, 5), "f4")}
    expected = burnish.load(tmp_path / "a", device=device).run(inputs)["y"]
    assert np.abs(expected).max() > 0.1
    np.testing.assert_array_equal(reloaded(engine, tmp_path).run(inputs)["y"], expected)


@pytest.mark.parametrize("policy", ["copy", "borrow"])
def test_a_stem_and_the_positions_after_it_are_saved_and_refitted(device, policy, tmp_path):
    def model(seed, where):
        random = np.random.default_rng(seed)
        shapes = {"w": (45, 3, 7, 7), "v": (45, 128), "token": (1, 1, 128), "places": (1, 41, 128)}
        weights = on_device(
            {name: random.normal(0, 0.1, shape).astype("f2") for name, shape in shapes.items()},
            where,
        )
        network = burnish.Network(23)
        node = network.add_node
        x = node("Cast", [network.add_input("x", "float32", [1, 3, 19, 31])], to=10)
        x = node("Relu", [node("Conv", [x, weights["w"]], strides=[2, 2], pads=[3] * 4)])
        x = node("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = node("Transpose", [node("Reshape", [x, np.array([1, 45, 40])])], perm=[0, 2, 1])
        x = node("Concat", [weights["token"], node("MatMul", [x, weights["v"]])], axis=1)
        network.add_output("y", node("Add", [x, weights["places"]]))
        return network

    inputs = {"x": np.random.default_rng(0).random((1, 3, 19, 31), "f4")}
    engine = reloaded(build(model(1, device), device, weights=policy), tmp_path)
    refitted = engine.refit(model(2, device), weights=policy)
    assert refitted.stats.kernels_compiled == 0
    for seed, each in ((1, engine), (2, refitted)):
        expected = build(model(seed, "cpu"), "cpu").run(inputs)["y"]
        np.testing.assert_allclose(each.run(inputs)["y"], expected, atol=5e-3)


def test_profiles_share_the_weights(device):
    network = language_model(on_device(random_weights(), device))
    profiles = [{"tokens": (1,)}, {"tokens": ((2,), (8,), (16,))}]
    sizes = [build(network, device, shapes=each).stats.weight_bytes for each in (None, profiles)]
    assert sizes[0] == sizes[1]


def test_what_cannot_fit_is_refused_before_tuning(device, tmp_path):
    network = language_model(on_device(random_weights(), device))
    phases = set()
    with pytest.raises(burnish.OutOfMemoryError) as refusal:
        burnish.build(
            network,
            device=device,
            weights="copy",
            memory_budget=1 << 19,
            progress=lambda phase, done, total: phases.add(phase),
        )
    for part in (
        "budget is 512.00 KiB",
        "MiB for weights",
        "for activations",
        "borrow the weights",
    ):
        assert part in str(refusal.value)
    assert phases <= {"optimizing", "fusing"}

    with pytest.raises(burnish.OutOfMemoryError, match=r"TiB for activations\n.*smaller shapes"):
        build(network, device, shapes={"tokens": (1 << 31,)})
    build(network, device).save(tmp_path / "engine")
    with pytest.raises(burnish.OutOfMemoryError, match="for weights"):
        burnish.load(tmp_path / "engine", device=device, memory_budget=1 << 19)


@pytest.mark.parametrize("policy", ["copy", "borrow"])
def test_refit_gives_new_weights_without_tuning(device, policy, tmp_path):
    old, new = random_weights(0), random_weights(1)
    engine = burnish.build(
        language_model(on_device(old, device)),
        device=device,
        precision="fp16" if policy == "copy" else None,
        shapes=[{"tokens": (1,)}, {"tokens": ((2,), (9,), (16,))}],
        optimization_level=1,
        weights=policy,
    )
    for original in (engine, reloaded(engine, tmp_path)):
        refitted = original.refit(language_model(on_device(new, device)), weights=policy)
        assert (refitted.stats.tactics_timed, refitted.stats.kernels_compiled) == (0, 0)
        assert refitted.stats.borrowed_bytes == engine.stats.borrowed_bytes
        assert (refitted.profiles, refitted.layers(1)) == (engine.profiles, engine.layers(1))
        expect_results(refitted, new, tolerance=2e-3)
        expect_results(original, old, tolerance=2e-3)
    expect_results(reloaded(refitted, tmp_path), new, tolerance=2e-3)

    changed = engine.refit(language_model(on_device(new, device), scale=1))
    assert changed.stats.tactics_timed == 0
    expect_results(changed, new, scale=1, tolerance=4e-3)


def test_refit_refuses_other_inputs_and_outputs():
    weights = random_weights()
    engine = build(language_model(weights), "cpu")
    with pytest.raises(burnish.InputError, match=r'output 0 is "y" f32\[n,500\] in the network'):
        engine.refit(language_model({**weights, "table": weights["table"][:500]}))
    wider = language_model(weights)
    wider.add_input("mask", "bool", ["n"])
    with pytest.raises(burnish.InputError, match=r'"mask" .* but missing in the engine'):
        engine.refit(wider)
    expect_results(engine, weights)


def test_a_borrowed_parameter_outlives_its_modules_conversion(device):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Embedding(WORDS, WIDTH, device=device)
    expected = layer.weight.detach().cpu().numpy()[TOKENS]
    network = burnish.Network(23)
    tokens = network.add_input("tokens", "int64", ["n"])
    network.add_output("y", network.add_node("Gather", [layer.weight, tokens]))
    engine = build(network, device, weights="borrow")
    assert engine.stats.borrowed_bytes == 2 * MATRIX_BYTES
    layer.half()
    squatters = [torch.zeros(WORDS, WIDTH, device=device) for _ in range(4)]
    np.testing.assert_array_equal(engine.run({"tokens": TOKENS})["y"], expected)
    del squatters


def stack_of_layers(matrices):
    network = burnish.Network(23)
    x = network.add_input("x", matrices[0].dtype, [8, matrices[0].shape[1]])
    for matrix in matrices:
        x = network.add_node("MatMul", [x, network.add_node("Transpose", [matrix])])
    network.add_output("y", x)
    return network


@pytest.mark.gpu
def test_gpu_memory_taken_by_each_policy_and_by_a_failed_build():
    import torch

    matrices = [torch.randn(8192, 8192, device="cuda").half() / 90 for _ in range(8)]
    size = sum(matrix.nbytes for matrix in matrices)
    network = stack_of_layers(matrices)
    x = expected = torch.randn(8, 8192, device="cuda").half()
    for matrix in matrices:
        expected = expected @ matrix.T
    burnish.build(network, device="cuda", weights="borrow")  # Loads the libraries.

    def stop(phase, done, total):
        if phase == "loading weights":
            raise KeyboardInterrupt

    free = torch.cuda.mem_get_info()[0]
    with pytest.raises(KeyboardInterrupt):
        burnish.build(network, device="cuda", weights="copy", progress=stop)
    assert free - torch.cuda.mem_get_info()[0] < size / 8
    for policy, copies in (("borrow", 0), ("copy", 1)):
        engine = burnish.build(network, device="cuda", weights=policy)
        torch.testing.assert_close(engine.run({"x": x})["y"], expected, atol=0.05, rtol=0.05)
        assert engine.stats.borrowed_bytes == (1 - copies) * size
        assert abs(free - torch.cuda.mem_get_info()[0] - copies * size) < size / 8


@pytest.mark.gpu
def test_a_budget_too_small_to_time_in_takes_the_guess(caplog, tmp_path):
    import torch

    matrix = torch.randn(4096, 4096, device="cuda").half() / 64
    engine = burnish.build(stack_of_layers([matrix]), device="cuda", memory_budget=16 << 20)
    assert engine.stats.borrowed_bytes == matrix.nbytes
    assert "taking the cost model's guess" in caplog.text
    x = torch.randn(8, 4096, device="cuda").half()
    for each in (engine, reloaded(engine, tmp_path)):
        torch.testing.assert_close(each.run({"x": x})["y"], x @ matrix.T, atol=0.02, rtol=0.02)


@pytest.mark.gpu
def test_a_constant_still_being_written_on_another_stream():
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        matrix = torch.zeros(256, 256, device="cuda")
        torch.cuda._sleep(1 << 29)
        matrix.fill_(1)
    network = stack_of_layers([matrix])
    for device in ("cuda", "cpu"):
        result = build(network, device).run({"x": np.ones((8, 256), "f4")})["y"]
        np.testing.assert_array_equal(result, np.full((8, 256), 256))


def test_refit_keeps_an_output_in_place(tmp_path):
    def counter(step):
        network = burnish.Network(23)
        state = network.add_input("state", "float32", [4])
        network.add_output("next", network.add_node("Add", [state, step]))
        return network

    step = np.arange(4, dtype="f4")
    engine = build(counter(step), "cpu", in_place_outputs={"next": "state"})
    state = np.ones(4, "f4")
    reloaded(engine, tmp_path).refit(counter(2 * step)).run({"state": state})
    np.testing.assert_array_equal(state, 1 + 2 * step)
