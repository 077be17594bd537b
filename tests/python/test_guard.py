"""The accuracy guard, behind `burnish optimize` and `optimize_model`."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch

import burnish
from burnish import _core
from burnish._speedster.search import _Search
from command_line import call, json_of
from graphs import parse, reference, relative_error
from quantizable import planted, products, rows

BOTH = [("/huge", "fp32"), ("/fragile", "fp16")]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(planted(), "model.onnx")
    (tmp_path / "samples").mkdir()
    for number, sample in enumerate(rows(16)):
        np.save(f"samples/{number:02}.npy", sample["x"])


def optimize(device, flags):
    return f"optimize model.onnx -o e --calibration samples --device {device} -O 1 {flags}"


def error_of(engine):
    x = rows(1, seed=5)[0]
    return relative_error(engine.run(x)["y"], reference(planted(), x)["y"])


def test_it_lifts_the_two_planted_layers_and_no_more(device):
    unguarded = burnish.build("model.onnx", device=device, precision="fp16", optimization_level=0)
    assert np.isnan(error_of(unguarded))
    text = call(optimize(device, "--precision fp16 --quantize int8 --max-drop 0.06")).stdout
    engine = burnish.load("e", device=device)
    assert [layer[:2] for layer in engine.lifted_layers] == BOTH
    assert [dtype.lstrip("u") for dtype in products(engine)] == [
        "int8",
        "float16",
        "int8",
        "float32",
        "int8",
        "int8",
    ]
    assert error_of(engine) < 0.06
    assert "lifted /huge to fp32: its result reaches" in text
    assert "lifted /fragile to fp16: quantizing it alone gives a relative error of" in text
    assert "The engine is int8 with fp16, with 2 layer(s) lifted" in text


@pytest.mark.parametrize(
    ("limit", "precision", "lifted"), [("0.003", "fp16", BOTH[:1]), ("1e-7", "fp32", [])]
)
def test_a_limit_that_cannot_be_met_gives_the_unquantized_engine(device, limit, precision, lifted):
    result = json_of(optimize(device, f"--precision fp16 --quantize int8 --max-drop {limit}"))
    engine = burnish.load("e", device=device)
    assert (engine.quantization, engine.precision) == (None, precision)
    assert [layer[:2] for layer in engine.lifted_layers] == lifted
    assert (
        result["search"]["trials"][-1]["obstacle"] == "no choice of layers to lift meets the limit"
    )
    assert (
        f"unquantized, in {precision}, because no quantized one meets"
        in result["search"]["verdict"]
    )


def test_without_wishes_it_takes_the_fastest_that_passes(device):
    search = json_of(optimize(device, "--metric top1 --max-drop 0.1"))["search"]
    passed = [trial for trial in search["trials"] if trial["milliseconds"] is not None]
    assert {trial["quantize"] for trial in search["trials"]} >= {"none", "int8"}
    assert all(trial["drop"] <= 0.1 for trial in passed)
    assert search["trials"][search["chosen"]] == min(
        passed, key=lambda trial: trial["milliseconds"]
    )


def test_held_out_samples_are_not_calibrated_on():
    np.save("samples/01.npy", rows(1)[0]["x"] * 3)
    call(optimize("cpu", "--quantize int8 --max-drop 10"))
    assert burnish.load("e", device="cpu").calibration["x"].high == max(
        each["x"].max() for each in rows(16)[::2]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize model.onnx -o e", "needs samples"),
        (optimize("cpu", "--held-out 1"), "more than 0 and less than 1"),
        (optimize("cpu", "--max-drop=-1"), "use 0 or more"),
        (optimize("cpu", "--metric top5"), "use relative_error or top1"),
    ],
)
def test_bad_requests(line, message):
    assert message in call(line, 2).stderr


def test_a_bad_held_out_sample_is_named():
    np.save("samples/03.npy", np.zeros((2, 64), np.float32))
    assert 'sample "03.npy": input "x" is all zero' in call(optimize("cpu", ""), 2).stderr


def combined(harm, lifted):
    """The error of the layers that stay quantized, if theirs are independent."""
    return float(np.linalg.norm([value for name, value in harm.items() if name not in lifted]))


def test_the_search_takes_few_measurements():
    harm = {f"{number}": 1e-4 for number in range(200)} | {"17": 0.5, "150": 0.2, "151": 0.3}
    calls = []

    def error(lifted):
        calls.append(lifted)
        return combined(harm, lifted)

    def drop(lifted):
        """The most harmful layer happens not to matter to the metric."""
        return error([*lifted, "17"])

    found = _core.fewest_lifts(list(harm), error, drop, 0.01, "fp16", lambda _: 0)
    assert [row[0] for row in found] == ["151", "150"]
    assert len(calls) < 60


def test_a_lucky_measurement_spares_no_sensitive_layer():
    harm = {f"{number}": 0.1 + number / 1000 for number in range(16)} | {"5": 0.3}
    error = partial(combined, harm)

    def drop(lifted):
        """The other layers' errors happen to cancel that of the worst."""
        return error([*lifted, "5"] if 5 <= len(lifted) < 15 else lifted)

    found = [
        row[0] for row in _core.fewest_lifts(list(harm), error, drop, 0.3, "fp16", lambda _: 0)
    ]
    assert found[0] == "5"
    assert error(found) <= 0.3 < error(found[:-1])


@pytest.mark.parametrize(("tuned", "builds"), [(0.31, 4), (np.inf, 1), (np.nan, 1)])
def test_few_engines_are_tuned_in_vain(tuned, builds):
    layers, tried = [f"{number}" for number in range(40)], []

    def drop(lifted):
        return 0.1 * (len(layers) - len(lifted)) ** 0.5

    def tuned_drop(rows):
        tried.append(len(rows))
        return tuned

    assert _core.fewest_lifts(layers, drop, drop, 0.3, "fp16", tuned_drop) is None
    assert tried == sorted(set(tried))
    assert len(tried) == builds


def saved_chain():
    weights = np.random.default_rng(0).standard_normal((12, 64, 64), np.float32) / 8
    nodes = " ".join(f"x{i + 1} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(x{i + 1})" for i in range(12))
    model = parse(
        f"(float[n,64] x) => (float[n,64] h12) {{ h0 = Tanh(x) {nodes} }}",
        **{f"w{i}": weight for i, weight in enumerate(weights)},
    )
    onnx.save(model, "model.onnx")
    return model


def test_optimize_model_lifts_more_if_the_tuned_engine_is_over_the_limit(monkeypatch):
    saved_chain()
    real = _Search._drop

    def int8_row(limit, gap):
        monkeypatch.setattr(_Search, "_drop", lambda *args: gap * real(*args))
        data = [((each["x"],), None) for each in rows(16)]
        options = {"device": "cpu", "quantize": "int8", "optimization_level": 0, "progress": False}
        fast = burnish.optimize_model("model.onnx", data, limit, "relative_error", **options)
        found = burnish.optimization_report(fast).networks[0].candidates
        (row,) = (row for row in found if row.technique == "int8")
        return row

    limit = 0.8 * int8_row(10, 1).metric_drop
    row = int8_row(limit, 1.5)
    assert row.status == "passed"
    assert row.metric_drop <= limit
    assert len(row.lifted_layers) > len(int8_row(limit, 1).lifted_layers)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7, 0.9])
def test_an_error_that_is_spread_over_all_layers(share):
    model = saved_chain()

    def chosen(limit):
        search = json_of(optimize("cpu", f"--quantize int8 --max-drop {limit}"))["search"]
        return search["trials"][search["chosen"]]

    limit = share * chosen(10)["drop"]
    trial, engine = chosen(limit), burnish.load("e", device="cpu")
    errors = [
        relative_error(engine.run(x)["h12"], reference(model, x)["h12"]) for x in rows(16)[1::2]
    ]
    assert engine.quantization == "int8"
    assert trial["drop"] == pytest.approx(np.mean(errors), rel=1e-3)
    assert 0.7 * limit < trial["drop"] <= limit


def as_module():
    weights = {
        x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in planted().graph.initializer
    }
    nn = torch.nn
    layers = [nn.Linear(64, 64, bias=number == 1) for number in range(1, 7)]
    for number, layer in enumerate(layers, 1):
        layer.weight.data = weights[f"w{number}"].t().contiguous()
    layers[0].bias.data = weights["b1"]
    after = [nn.ReLU(), nn.Tanh(), nn.ReLU(), nn.LayerNorm(64), nn.Tanh(), nn.Identity()]
    return nn.Sequential(*(each for pair in zip(layers, after, strict=True) for each in pair))


@pytest.mark.parametrize("kind", ["onnx", "torch"])
def test_optimize_model_lifts_them_too(device, kind, capsys):
    wrap = torch.from_numpy if kind == "torch" else np.asarray
    fragile, huge = ("2/linear_1", "6/linear_3") if kind == "torch" else ("/fragile", "/huge")

    def candidates(limit):
        fast = burnish.optimize_model(
            as_module() if kind == "torch" else "model.onnx",
            [((wrap(each["x"]),), None) for each in rows(16)],
            limit,
            "relative_error",
            device=device,
            quantize="int8",
            optimization_level=0,
            progress=False,
        )
        return {
            row.technique: row for row in burnish.optimization_report(fast).networks[0].candidates
        }

    found = candidates(0.06)
    mended, quantized = found["fp16, overflows lifted"], found["int8"]
    assert [row.status for row in (found["fp16"], mended, quantized)] == [
        "rejected",
        "passed",
        "passed",
    ]
    assert [layer.name for layer in mended.lifted_layers] == [huge]
    assert [layer.name for layer in quantized.lifted_layers] == [huge] * (device == "cuda") + [
        fragile
    ]
    assert "quantizing it alone" in capsys.readouterr().out

    assert candidates(0.003)["int8"].status == "rejected"
    assert "No quantized candidate meets the limit" in capsys.readouterr().out
