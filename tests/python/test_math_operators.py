"""What ONNX's node tests leave out for attention, norms, algebra and signals."""

import numpy as np
import onnx.reference
import pytest

import burnish
from graphs import normal
from one_node import Stored, assert_close, build, check, one_node


def by_specification(case):
    return onnx.reference.ReferenceEvaluator(case[0]).run(None, case[1])


def symbols(*sizes):
    return {size: f"n{size}" for size in sizes}


@pytest.mark.parametrize(
    "options",
    [{"is_causal": 1}, {"left_window_size": 3, "right_window_size": 1, "softcap": 2.0}],
    ids=["causal", "window"],
)
def test_one_attention_engine_serves_prompt_and_decoding(device, options):
    def step(length, past):
        inputs = [normal(3, length, size, seed=i) for i, size in enumerate([64, 32, 16])]
        inputs += [normal(3, 1, length, past + length) > -0.3]
        inputs += [normal(3, 2, past, 16), normal(3, 2, past, 8)]
        heads = {"q_num_heads": 4, "kv_num_heads": 2}
        return one_node(
            "Attention", inputs, 3, opset=25, symbols=symbols(5, 6, 11), **heads, **options
        )

    engine = build(step(5, 6)[0], device)
    for case in (step(5, 6), step(40, 0), step(1, 40)):
        for actual, wanted in zip(
            engine.run(case[1]).values(), by_specification(case), strict=True
        ):
            assert_close(actual, wanted)


def test_attention_without_a_mask_keeps_a_nan(device):
    q = normal(1, 2, 3, 8)
    q[0, 1, 2, 0] = np.nan
    case = one_node("Attention", [q, normal(1, 2, 3, 8), normal(1, 2, 3, 8)], is_causal=1)
    check(device, case, by_specification(case))


@pytest.mark.parametrize("op", ["Attention", "RotaryEmbedding", "GroupedMatMul", "LinearAttention"])
def test_every_size_may_be_a_symbol(device, op):
    inputs, options = {
        "Attention": ([normal(2, 6, 5, 8), normal(2, 3, 7, 8), normal(2, 3, 7, 4)], {}),
        "RotaryEmbedding": ([normal(2, 3, 5, 8), normal(2, 5, 4), normal(2, 5, 4, seed=1)], {}),
        "GroupedMatMul": (
            [normal(5, 8), normal(3, 8, 4), np.arange(10).reshape(5, 2) % 3, normal(3, 4)],
            {},
        ),
        "LinearAttention": (
            [normal(2, 7, 8), normal(2, 7, 4) / 3, normal(2, 7, 6), None, None, normal(2, 7, 1)],
            {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "delta"},
        ),
    }[op]
    outputs = 2 if op == "LinearAttention" else 1
    case = one_node(op, inputs, outputs, opset=29, symbols=symbols(*range(2, 9)), **options)
    check(device, case, by_specification(case))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("bqc,bchw->bqhw", [(2, 5, 8), (2, 8, 3, 4)]),
        ("...ij,...jk", [(1, 3, 4, 5), (2, 1, 5, 6)]),
        ("ij,kl,jk->li", [(2, 3), (4, 5), (3, 4)]),
        ("iji,jk->ki", [(3, 4, 3), (4, 5)]),
        ("iii", [(4, 4, 4)]),
        ("bA, Ca", [(2, 3), (4, 5)]),
        ("ijk,jl->l", [(2, 3, 4), (3, 5)]),
        ("ij,j->i", [(3, 1), (4,)]),
        (",i->i", [(), (4,)]),
        ("ij,jk", [(3, 0), (0, 4)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_einsum(device, equation, shapes, dtype):
    inputs = [np.asarray(normal(*shape, seed=i) * 4, dtype) for i, shape in enumerate(shapes)]
    named = symbols(2, 3, 5) if dtype == np.float32 else None
    case = one_node("Einsum", inputs, equation=equation, symbols=named)
    check(device, case, [np.einsum(equation, *inputs)])


@pytest.mark.parametrize(("size", "named"), [(1, False), (4, False), (19, False), (6, True)])
def test_determinant(device, size, named):
    x = normal(5, size, size)
    x[1], x[2, :, 0], x[3, -1, 0] = np.eye(size)[::-1], 0, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.linalg.det(x)
    check(device, one_node("Det", [x], symbols=symbols(5, 6) if named else None), [expected], 1e-4)


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def transform(x, length, *, inverse, onesided):
    z = x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]
    if inverse and onesided:
        return np.fft.irfft(z, length, 1)[..., None].astype(np.float32)
    y = as_pairs((np.fft.ifft if inverse else np.fft.fft)(z, length, 1))
    return y[:, : y.shape[1] // 2 + 1] if onesided else y


MODES = {
    "forward": (2, {"inverse": 0, "onesided": 0}),
    "inverse": (2, {"inverse": 1, "onesided": 0}),
    "from_real": (1, {"inverse": 0, "onesided": 1}),
    "to_real": (2, {"inverse": 1, "onesided": 1}),
}


@pytest.mark.parametrize(
    ("mode", "length"),
    [(mode, length) for mode in MODES for length in (7, 400)]
    + [("forward", 1009), ("to_real", 2 * 263), ("from_real", 1 << 17)],
)
def test_dft_of_a_fixed_length(device, mode, length):
    parts, options = MODES[mode]
    x = normal(2, length * 9 // 10, 3, parts)
    case = one_node("DFT", [x, Stored(length), Stored(1)], **options)
    check(device, case, [transform(x, length, **options)])


@pytest.mark.parametrize("mode", ["from_real", "to_real"])
def test_dft_of_any_length(device, mode):
    parts, options = MODES[mode]
    model, _ = one_node("DFT", [normal(3, 9, parts)], opset=17, symbols=symbols(9), **options)
    engine = build(model, device)
    for length in (2, 9, 256, 257, 16001):
        x = normal(3, length, parts)
        assert_close(engine.run({"x0": x})["y0"], transform(x, None, **options))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_dft_stays_in_fp32(device, precision):
    x = normal(2, 400, 1) * 3e4
    expected = transform(x, None, inverse=0, onesided=0)
    check(device, one_node("DFT", [x]), [expected], precision=precision)


def test_dft_takes_its_axis_and_length_at_run_time(device):
    x = normal(4, 6, 5, 2)
    engine = build(one_node("DFT", [x, np.array(1), np.array(1)])[0], device)
    for length, axis in [(3, 0), (9, -2), (600, 1)]:
        y = engine.run({"x0": x, "x1": np.array(length), "x2": np.array(axis)})["y0"]
        assert_close(y, as_pairs(np.fft.fft(x @ np.array([1, 1j]), length, axis % 4)))
    for length, axis in [(3, 3), (3, -1), (0, 0)]:
        with pytest.raises(burnish.Error):
            engine.run({"x0": x, "x1": np.array(length), "x2": np.array(axis)})


@pytest.mark.parametrize("parts", [1, 2])
def test_stft_of_speech(device, parts):
    inputs = [normal(2, 4000, parts), Stored(160), Stored(np.hanning(400), np.float32)]
    frames = np.lib.stride_tricks.sliding_window_view(inputs[0], 400, 1)[:, ::160]
    frames = (frames * inputs[2].value).swapaxes(2, 3).reshape(-1, 400, parts)
    expected = transform(frames, 400, inverse=0, onesided=parts == 1).reshape(2, 23, -1, 2)
    check(device, one_node("STFT", inputs, onesided=parts == 1, symbols=symbols(4000)), [expected])


def test_mel_matrix_of_speech(device):
    numbers = [np.int64(80), np.int64(400), np.int64(16000), np.float32(20), np.float32(7600)]
    check(device, one_node("MelWeightMatrix", [Stored(x) for x in numbers]))


def test_lp_norm_of_extreme_rows(device):
    x = normal(4, 9) * np.array([[1], [0], [1e30], [1e-30]], np.float32)
    case = one_node("LpNormalization", [x])
    check(device, case, by_specification(case))


def test_an_ignored_label_hides_an_infinite_loss(device):
    x, labels = normal(4, 3), np.array([0, 1, 2, 1])
    x[:, 1] = -np.inf
    case = one_node("NegativeLogLikelihoodLoss", [x, labels], ignore_index=1, symbols=symbols(4))
    check(device, case, [-(x[0, 0] + x[2, 2]) / 2])


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("Attention", [normal(1, 2, 8)] * 3, {"q_num_heads": 0}, "must be positive"),
        ("Attention", [normal(1, 3, 2, 8)] + [normal(1, 2, 2, 8)] * 2, {}, "not a multiple"),
        ("Einsum", [normal(2, 3)], {"equation": "ij,jk"}, "2 terms for 1 inputs"),
        ("Einsum", [normal(2, 3)], {"equation": "ijk"}, "does not fit the shape"),
        ("Einsum", [normal(2, 3)], {"equation": "ij->k"}, "that no input has"),
        ("Det", [normal(2, 3)], {}, r"must be \[3,3\]"),
        ("DFT", [normal(2, 8, 3)], {}, "size 1 or 2"),
        ("STFT", [normal(1, 8, 1), Stored(0)], {}, "frame_step is 0"),
        (
            "GroupNormalization",
            [normal(1, 6, 2), normal(6), normal(6)],
            {"num_groups": 4},
            "divide",
        ),
    ],
)
def test_a_node_that_makes_no_sense_is_explained(op, inputs, options, message):
    with pytest.raises(burnish.InputError, match=message):
        build(one_node(op, inputs, **options)[0], "cpu")
