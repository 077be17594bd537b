"""Finding ranges, keeping them in a cache, and refusing bad samples."""

import gc
import struct
import weakref

import numpy as np
import onnx
import pytest

import burnish
from command_line import call, json_of
from graphs import MLP, mlp_inputs, normal, parse, reference, relative_error
from quantizable import DENSE, DENSE_WEIGHTS, RESIDUAL, images, matrix, products, rows

QUIET = {"device": "cpu", "progress": False}


def clip_of(values, **options):
    samples = [{"x": part} for part in np.split(values.astype(np.float32).reshape(-1, 64), 8)]
    return 127 * burnish.calibrate(DENSE, samples, **options, **QUIET)["x"].scale


def test_ranges_are_those_of_the_tensors(device):
    samples = rows(5)
    ranges = burnish.calibrate(DENSE, samples, method="minmax", device=device, progress=False)
    x = np.concatenate([sample["x"] for sample in samples])
    hidden = np.maximum(x @ DENSE_WEIGHTS["w1"] + DENSE_WEIGHTS["b1"], 0)
    assert list(ranges) == ["hidden", "x"]
    for name, values in {"x": x, "hidden": hidden}.items():
        found = ranges[name]
        wanted = [np.abs(values).max() / 127, values.min(), values.max()]
        np.testing.assert_allclose([found.scale, found.low, found.high], wanted, rtol=1e-5)
        np.testing.assert_allclose(found.means, values.mean(0), atol=1e-5)


@pytest.mark.parametrize("percentile", [50, 99, 99.9, 100])
def test_percentile_is_numpys(percentile):
    values = np.random.default_rng(0).standard_t(3, 64 * 4096)
    wanted = np.percentile(np.abs(values), percentile)
    assert clip_of(values, method="percentile", percentile=percentile) == pytest.approx(
        wanted, 0.02
    )


def test_mse_finds_the_clip_with_the_least_error():
    values = np.random.default_rng(0).laplace(size=64 * 16384)
    values[:2] = -16, 16

    def error(clip):
        return np.mean(
            (np.round(np.clip(values, -clip, clip) * 127 / clip) * clip / 127 - values) ** 2
        )

    assert error(clip_of(values)) < 1.02 * min(map(error, np.arange(4, 16, 0.25))) < 0.7 * error(16)


def test_entropy_clips_a_stray_value_and_keeps_an_even_spread():
    rng = np.random.default_rng(0)
    bell = rng.standard_normal(64 * 4096)
    bell[0] = 40
    assert 3 < clip_of(bell, method="entropy") < 8
    assert clip_of(rng.uniform(-5, 5, 64 * 4096), method="entropy") > 4.9


def test_a_sample_is_let_go_before_the_next_but_one_is_made():
    made = []

    def samples():
        for number in range(20):
            gc.collect()
            assert sum(each() is not None for each in made) <= 1
            x = normal(4, 64, seed=number)
            made.append(weakref.ref(x))
            yield {"x": x}

    assert burnish.calibrate(DENSE, samples(), **QUIET)["x"].scale > 0
    assert len(made) == 20


def test_samples_may_have_other_sizes_and_wider_types_than_the_engine():
    samples = [{"x": each["x"].astype(np.float64)} for each in rows(3, size=7)]
    engine = burnish.build(
        DENSE, shapes={"x": (2, 64)}, quantize="int8", calibration=samples, **QUIET
    )
    assert engine.calibration == burnish.calibrate(DENSE, rows(3, size=7), **QUIET)
    assert products(engine) == ["int8", "uint8"]


def test_smoothing_saves_a_layer_with_outlier_channels():
    gains = np.where(np.arange(64) % 29 == 0, 200, 1).astype(np.float32)
    model = parse(
        "(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=matrix(1) / gains[:, None]
    )
    samples = [{"x": each["x"] * gains} for each in rows(33)]
    ranges = burnish.calibrate(model, samples[1:], **QUIET)
    plain = burnish.Calibration(x=ranges["x"]._replace(channels=()))
    smoothed, crushed = (
        relative_error(
            burnish.build(model, quantize="int8", calibration=each, **QUIET).run(samples[0])["y"],
            reference(model, samples[0])["y"],
        )
        for each in (ranges, plain)
    )
    assert smoothed < 0.03
    assert crushed > 0.5


def test_biases_make_up_for_rounded_weights():
    model = parse("(float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=matrix(1))
    x = {"x": np.abs(normal(4096, 64)) + 2}
    ranges = burnish.calibrate(model, x, **QUIET)
    corrected, plain = (
        np.abs(
            (
                burnish.build(model, quantize="int8", calibration=each, **QUIET).run(x)["y"]
                - reference(model, x)["y"]
            ).mean(0)
        ).mean()
        for each in (ranges, burnish.Calibration(x=ranges["x"]._replace(means=())))
    )
    assert corrected < plain / 20


def hex_of(value):
    return struct.pack(">f", value).hex()


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n")])
def test_reads_tensorrts_cache(tmp_path, start, end):
    lines = [
        "TRT-8601-EntropyCalibration2",
        f"x: {hex_of(0.5)}",
        f"onnx::Conv_3:0: {hex_of(2).upper()}",
        "(Unnamed Layer* 1) [Shuffle]_output: 0",
    ]
    (tmp_path / "é c.cache").write_bytes((start + end.join(lines)).encode())
    ranges = burnish.Calibration.load(tmp_path / "é c.cache")
    assert {name: each.scale for name, each in ranges.items()} == {
        "x": 0.5,
        "onnx::Conv_3:0": 2,
        "(Unnamed Layer* 1) [Shuffle]_output": 0,
    }


def test_a_saved_cache_is_tensorrts_and_loses_nothing(tmp_path):
    ranges = burnish.calibrate(RESIDUAL, images(2), **QUIET)
    ranges.save(tmp_path / "c.cache")
    header, *lines = (tmp_path / "c.cache").read_text().splitlines()
    values = dict(line.rsplit(": ", 1) for line in lines)
    assert header == "TRT-8600-EntropyCalibration2"
    assert {len(x) for x in values.values()} == {8}
    assert values["pooled"] == hex_of(ranges["pooled"].scale)
    assert burnish.Calibration.load(tmp_path / "c.cache") == ranges


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a calibration cache"),
        ("x: 3f800000\n", "not a calibration cache"),
        ("TRT-8600-EntropyCalibration2\n", "has no tensor"),
        ("TRT-8600-EntropyCalibration2\nx: 3f800000\ny: 3f80", "line 3 is not"),
        ("TRT-8600-EntropyCalibration2\nx: 7fc00000\n", "line 2 is not"),
        ("TRT-8600-EntropyCalibration2\nx: bf800000\n", '"x" is negative'),
        ("TRT-8600-EntropyCalibration2\nother: 3f800000\n", 'no range for any .* "x", "hidden"'),
    ],
)
def test_a_bad_cache_is_explained(tmp_path, text, message):
    (tmp_path / "c.cache").write_text(text)
    with pytest.raises(burnish.InputError, match=message):
        burnish.build(DENSE, quantize="int8", calibration=tmp_path / "c.cache", **QUIET)


def test_a_layer_without_a_range_stays_in_floats(caplog):
    ranges = burnish.Calibration(x=burnish.TensorRange(0.03))
    assert products(burnish.build(DENSE, quantize="int8", calibration=ranges, **QUIET)) == [
        "int8",
        "float32",
    ]
    assert 'no range for "hidden"' in caplog.text


def with_nan(x):
    x = x.copy()
    x[1, 2] = np.nan
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:0], 'sample 2: input "x" is empty'),
        (np.zeros_like, 'sample 2: input "x" is all zero'),
        (with_nan, 'sample 2: input "x" holds NaN, first at element 66'),
        (
            lambda x: x[:, :60],
            r'sample 2: input "x" has the shape 16x60, but the model takes \[n,64\]',
        ),
        (lambda x: x[0], 'sample 2: input "x" has the shape 64,'),
        (lambda x: x.astype(np.int64), 'sample 2: input "x" is int64'),
        (lambda x: x * np.inf, 'sample 2: .* "x" NaN or infinite; check the scale of input "x"'),
        (lambda x: "text", 'sample 2: .*"x"'),
    ],
)
def test_a_bad_sample_is_named_with_its_input(change, message):
    samples = rows(4)
    samples[2] = {"x": change(samples[2]["x"])}
    with pytest.raises(burnish.InputError, match=message):
        burnish.build(DENSE, quantize="int8", calibration=samples, **QUIET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "give samples .* or a calibration cache"),
        ({"quantize": "fp8"}, "give samples .* or a calibration cache"),
        ({"quantize": "int8", "calibration": []}, 'is empty: it has no sample 0; .* "x"'),
        ({"quantize": "int8", "calibration": [{}]}, 'sample 0: input "x" is missing'),
        ({"quantize": "int8", "calibration": [{"z": normal(1, 64)}]}, 'sample 0: .* no input "z"'),
        ({"quantize": "int8", "calibration": [normal(1, 64)]}, "sample 0: it must be a dict"),
        ({"quantize": "int8", "calibration": 3}, "give an iterable of dicts"),
        ({"quantize": "int3"}, "give one of int8, fp8, int8-weights, int4-weights"),
        ({"calibration": rows(1)}, 'serves only quantize="int8"'),
        ({"precision": "int8"}, "with the quantize option"),
        ({"lifted_layers": [burnish.LiftedLayer("/none")]}, '"/none" is not a node'),
    ],
)
def test_a_bad_request_says_what_to_give(options, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.build(DENSE, **options, **QUIET)


def test_one_input_that_is_always_zero_gets_a_warning(caplog):
    burnish.calibrate(MLP, [mlp_inputs() | {"offset": np.zeros((5, 8), np.float32)}], **QUIET)
    assert 'input "offset" is empty or all zero in sample 0' in caplog.text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(DENSE, "dense.onnx")
    (tmp_path / "samples").mkdir()
    first, second, third = (sample["x"] for sample in rows(3))
    np.save("samples/0.npy", np.asfortranarray(first))
    np.savez("samples/1.npz", second)
    np.savez_compressed("samples/2.npz", x=third.astype(">f8"))
    (tmp_path / "samples" / "notes.txt").write_text("not a sample")
    return tmp_path / "samples"


def test_the_command_calibrates_on_a_folder_and_reuses_its_cache(folder):
    build = "build dense.onnx --device cpu --quantize int8"
    assert (
        json_of(f"{build} -o a.engine --calibration samples --save-calibration c")["quantize"]
        == "int8"
    )
    call(f"{build} -o b.engine --calibration c")
    assert (folder.parent / "a.engine").read_bytes() == (folder.parent / "b.engine").read_bytes()
    assert burnish.Calibration.load("c") == burnish.calibrate(DENSE, rows(3), **QUIET)
    assert burnish.Calibration.load("c") == burnish.calibrate(DENSE, folder, **QUIET)


def test_the_command_names_a_bad_file(folder):
    def error():
        return call("build dense.onnx -o a.engine --quantize fp8 --calibration samples", 2).stderr

    np.save("samples/3.npy", with_nan(normal(2, 64)))
    assert 'sample "3.npy": input "x" holds NaN' in error()
    whole = (folder / "2.npz").read_bytes()
    for damaged in (whole[:-30], whole[:200] + b"\xff\xff" + whole[202:]):
        (folder / "2.npz").write_bytes(damaged)
        assert "2.npz: it is truncated or damaged" in error()
    for path in folder.glob("*.np?"):
        path.unlink()
    assert 'no .npy or .npz file; save each sample there, with an array for "x"' in error()
