"""Engines that Burnish quantizes, and files that come quantized."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import burnish
import workloads
from graphs import normal, parse, reference, relative_error
from one_node import MICROSOFT, Stored, one_node
from quantizable import DENSE, DENSE_WEIGHTS, RESIDUAL, images, matrix, products, rows

KINDS = ["int8", "fp8", "int8-weights", "int4-weights"]


def build(model, device, quantize=None, samples=None, **options):
    calibration = samples if quantize in ("int8", "fp8") else None
    return burnish.build(
        model,
        device=device,
        quantize=quantize,
        calibration=calibration,
        optimization_level=1,
        progress=False,
        **options,
    )


def to_integers(x, scale, low=-128, high=127):
    return np.clip(np.round(x / scale), low, high) * scale


def to_fp8(x, scale):
    return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_the_function_is_the_documented_one(device, quantize):
    ranges = burnish.Calibration(x=burnish.TensorRange(0.02), hidden=burnish.TensorRange(0.01))
    x, (w1, b1, w2) = normal(33, 64), DENSE_WEIGHTS.values()
    if quantize == "int8":
        w1, w2 = (to_integers(w, np.abs(w).max(0) / 127) for w in (w1, w2))
        hidden = to_integers(to_integers(x, 0.02) @ w1 + b1, 1.27 / 255, 0, 255)
    else:
        w1, w2 = (to_fp8(w, np.abs(w).max(0) / 448) for w in (w1, w2))
        hidden = to_fp8(np.maximum(to_fp8(x, 8 * 2.54 / 448) @ w1 + b1, 0), 8 * 1.27 / 448)
    found = build(DENSE, device, quantize, ranges).run({"x": x})["y"]
    # Hopper sums FP8 in fewer bits, which moves some values to the next code.
    assert relative_error(found, hidden @ w2) < (
        1e-2 if (device, quantize) == ("cuda", "fp8") else 5e-4
    )


# The best 16 evenly spaced levels leave a normal variable with a relative error of 0.107.
@pytest.mark.parametrize(
    ("quantize", "least", "most"), [("int8-weights", 2e-3, 1e-2), ("int4-weights", 4e-2, 0.107)]
)
def test_weights_alone_are_rounded_and_the_head_is_not(device, quantize, least, most):
    engine, x = build(DENSE, device, quantize, precision="fp16"), rows(1)[0]
    assert least < relative_error(engine.run(x)["y"], reference(DENSE, x)["y"]) < most
    assert products(engine) == [quantize[:4], "float16"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_codes_pass_through_residuals_pools_and_concats(device, precision):
    engine, x = (
        build(RESIDUAL, device, "int8", images(8), precision=precision),
        images(1, seed=1)[0],
    )
    assert relative_error(engine.run(x)["y"], reference(RESIDUAL, x)["y"]) < 0.02
    layers = engine.layers()
    convs = [index for index, layer in enumerate(layers) if layer.kind == "conv"]
    between = [(layer.kind, layer.dtype[-4:]) for layer in layers[convs[1] : convs[-1] + 1]]
    assert between == [("conv", "int8")] * 4 + [("reduce", "int8")] + [("conv", "int8")] * 3


def test_a_concat_of_unlike_parts_is_not_crushed():
    model = parse(
        """(float[n,64] x) => (float[n,64] y) {
            boxes = MatMul(x, wide)
            logits = MatMul(x, w)
            scores = Sigmoid(logits)
            both = Concat<axis = 1>(boxes, scores)
            y = MatMul(both, last)
        }""",
        wide=matrix(1) * 300,
        w=matrix(2),
        last=np.concatenate([matrix(3) / 300, matrix(4)]),
    )
    engine, x = build(model, "cpu", "int8", rows(16)), rows(1, seed=1)[0]
    assert products(engine) == ["int8", "int8", "float32"]
    assert relative_error(engine.run(x)["y"], reference(model, x)["y"]) < 0.03


def test_named_layers_are_left_out(device):
    engine = build(DENSE, device, "int8", rows(2), layer_precisions={"/y": "fp32"})
    assert products(engine) == ["int8", "float32"]


@pytest.mark.parametrize("quantize", KINDS)
def test_an_engine_stores_codes_and_its_choices(tmp_path, device, quantize):
    lifted = [burnish.LiftedLayer("/y", "fp32", "for a reason")]
    model = parse(
        "(float[n,64] x) => (float[n,1] y) { a = MatMul(x, w) y = MatMul(a, v) }",
        w=matrix(1, 64, 8192),
        v=matrix(2, 8192, 1),
    )
    engine = build(model, device, quantize, rows(2), precision="fp16", lifted_layers=lifted)
    engine.save(tmp_path / "e")
    loaded, x = burnish.load(tmp_path / "e", device=device), rows(1)[0]
    assert (loaded.precision, loaded.quantization, loaded.lifted_layers) == (
        "fp16",
        quantize,
        lifted,
    )
    assert loaded.calibration == engine.calibration
    np.testing.assert_array_equal(loaded.run(x)["y"], engine.run(x)["y"])
    np.testing.assert_array_equal(loaded.refit(model).run(x)["y"], engine.run(x)["y"])
    if device == "cpu":
        assert (tmp_path / "e").stat().st_size < 64 * 8192 * (
            0.5 if "4" in quantize else 1
        ) + 180_000


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("model", "samples", "quantize"),
    [
        (RESIDUAL, images, "int8"),
        (RESIDUAL, images, "fp8"),
        *((DENSE, rows, each) for each in KINDS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gpu_computes_the_cpus_quantized_function(
    tmp_path, model, samples, quantize, precision
):
    on_cpu = build(model, "cpu", quantize, samples(8), precision=precision)
    on_cpu.save(tmp_path / "e")
    on_gpu, x = burnish.load(tmp_path / "e", device="cuda", tune="never"), samples(1, seed=1)[0]
    wanted = on_cpu.run(x)["y"]
    difference = relative_error(on_gpu.run(x)["y"], wanted)
    cost = relative_error(wanted, reference(model, x)["y"])
    print(
        f"\n{quantize} {precision}: the devices differ by {difference:.1e}; quantizing, {cost:.1e}"
    )
    # Integer sums are exact. In floats a value now and then rounds to the next code, which moves
    # more values of the next layer, so that over many layers the two roundings part ways.
    if precision == "fp32" and quantize != "fp8":
        assert difference < cost / 50
    else:
        assert difference < (cost if (model, quantize) == (RESIDUAL, "fp8") else cost / 2)


@pytest.mark.gpu
@pytest.mark.full_size
def test_store_bound_int8_layers_run_thousands_of_times():
    model, (x,) = workloads.load("resnet50-b128")
    fast = burnish.compile(model, (x,), quantize="int8", calibration=[x], progress=False)
    first = fast(x)
    assert all(torch.equal(fast(x), first) for _ in range(3000))
    assert relative_error(first.cpu(), model(x).cpu()) < 0.05


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_files_from_onnx_runtimes_quantizer_run_in_8_bits(tmp_path, device, form, signed):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter(images(4))

        def get_next(self):
            return next(self.samples, None)

    onnx.save(RESIDUAL, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "codes.onnx",
        Reader(),
        quant_format=getattr(quantization.QuantFormat, form),
        per_channel=True,
        reduce_range=not signed,  # Its own AVX2 kernels saturate on uint8 with whole int8 weights.
        activation_type=getattr(quantization.QuantType, "QInt8" if signed else "QUInt8"),
    )
    engine, x = build(tmp_path / "codes.onnx", device), images(1, seed=1)[0]
    assert relative_error(engine.run(x)["y"], reference(tmp_path / "codes.onnx", x)["y"]) < 0.01
    assert [dtype[-4:] for dtype in products(engine)[1:]] == ["int8"] * 8


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "dtype"),
    [
        (4, 32, None, np.float32),
        (4, 128, "packed", np.float16),
        (4, 16, "float", np.float32),
        (8, 64, "packed", np.float16),
        (2, 32, "packed", np.float32),
    ],
)
def test_matmul_n_bits(device, bits, block, zeros, dtype):
    depth, columns, rng = 200, 24, np.random.default_rng(bits)
    blocks = -(-depth // block)
    packed = rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
    scales = rng.uniform(0.5, 1, (columns, blocks)).astype(dtype) / 2**bits
    points = {
        None: None,
        "packed": Stored(rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)),
        "float": Stored(rng.uniform(6, 9, (columns, blocks)), dtype),
    }[zeros]
    inputs = [
        normal(2, 3, depth).astype(dtype),
        Stored(packed),
        Stored(scales),
        points,
        None,
        Stored(normal(columns), dtype),
    ]
    model, feeds = one_node(
        "MatMulNBits", inputs, domain=MICROSOFT, K=depth, N=columns, bits=bits, block_size=block
    )
    engine = build(model, device)
    limit = 1e-5 if dtype == np.float32 else 2e-3
    assert relative_error(engine.run(feeds)["y0"], reference(model, feeds)["y0"]) < limit
    if device == "cuda" and dtype == np.float16:
        assert products(engine) == [f"int{bits}"]


class Halves(torch.nn.Module):
    """Two engines, with an operator between them that stays in PyTorch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 32)

    def forward(self, x):
        return self.second(torch.tanh(self.first(x)) * 100)


@pytest.mark.parametrize("left", [(), ["aten.tanh"]])
@torch.no_grad()
def test_compile_calibrates_on_calls(device, left):
    module = Halves().to(device)
    calls = [(torch.from_numpy(each["x"]).to(device), "a label") for each in rows(17)]
    x = calls.pop()[0]
    options = {
        "quantize": "int8",
        "torch_executed_ops": left,
        "progress": False,
        "optimization_level": 0,
    }
    fast = burnish.compile(module, (x,), calibration=iter(calls), **options)
    assert [dtype for engine in fast.engines for dtype in products(engine)] == ["int8", "int8"]
    assert relative_error(fast(x).cpu(), module(x).cpu()) < 0.02
    other = copy.deepcopy(module)
    other.second.weight.neg_()
    fast.refit(other)
    assert relative_error(fast(x).cpu(), other(x).cpu()) < 0.02
    for samples, message in [
        (None, "give samples like the example"),
        ([], "is empty: it has no sample 0"),
        ([x, x * torch.nan], 'sample 1: input "x" holds NaN'),
        ([x, x, x * 0], 'sample 2: input "x" is all zero'),
        ([x[:, :3]], 'sample 0: .*"x"'),
    ]:
        with pytest.raises(burnish.InputError, match=message):
            burnish.compile(module, (x,), calibration=samples, **options)
