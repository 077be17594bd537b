"""Precisions, input and output formats, and shape profiles."""

import numpy as np
import pytest

import burnish
from graphs import (
    CONV,
    MLP,
    TOLERANCES,
    assert_matches,
    mlp_inputs,
    normal,
    parse,
    reference,
    relative_error,
)


def build(model, device, **options):
    return burnish.build(model, device=device, optimization_level=0, **options)


def matmul_types(engine):
    return [layer.dtype for layer in engine.layers() if layer.kind == "matmul"]


def rows(low, usual, high):
    return {
        name: [(count, width) for count in (low, usual, high)]
        for name, width in (("x", 32), ("offset", 8))
    }


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", "float32"), ("tf32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")],
)
def test_precision_changes_the_layers_but_not_the_interface(precision, dtype):
    engine = build(MLP, "cpu", precision=precision)
    assert matmul_types(engine) == [dtype, dtype]
    assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()), precision)


def test_the_last_matching_layer_precision_wins(device):
    overrides = {"/*": "bf16", "/h*d": "fp32"}
    engine = build(MLP, device, precision="fp16", layer_precisions=overrides)
    assert matmul_types(engine) == ["bfloat16", "float32"]
    assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()), "bf16")


def test_layers_kept_in_fp32_take_values_beyond_fp16():
    inputs = mlp_inputs()
    inputs["x"] *= 1e6
    engine = build(MLP, "cpu", precision="fp16", layer_precisions={"*": "fp32"})
    assert_matches(engine.run(inputs), reference(MLP, inputs))


def test_an_image_goes_in_and_out_channels_last(device):
    formats = {"image": "uint8:hwc", "features": "float16:hwc"}
    engine = build(CONV, device, io_formats=formats)
    assert [(i.dtype, i.shape) for i in engine.inputs] == [("uint8", (-1, -1, -1, 3))]
    image = np.random.default_rng(0).integers(0, 256, (2, 9, 14, 3), dtype=np.uint8)
    features = engine.run({"image": image})["features"]
    expected = reference(CONV, {"image": image.transpose(0, 3, 1, 2).astype(np.float32)})
    assert features.dtype == np.float16
    assert relative_error(features.transpose(0, 3, 1, 2), expected["features"]) <= 2**-11


def test_io_formats_survive_the_engine_file(tmp_path):
    formats = {"x": "float16", "label": "int32"}
    build(MLP, "cpu", io_formats=formats).save(tmp_path / "mlp.engine")
    inputs = mlp_inputs()
    outputs = burnish.load(tmp_path / "mlp.engine", device="cpu").run(
        inputs | {"x": inputs["x"].astype(np.float16)}
    )
    expected = reference(MLP, inputs)
    assert outputs["label"].dtype == np.int32
    assert outputs["label"].tolist() == expected["label"].tolist()
    assert relative_error(outputs["y"], expected["y"]) <= TOLERANCES["fp16"]


def test_any_size_works_without_a_profile(device):
    engine = build(CONV, device)
    for shape in [(1, 3, 1, 1), (2, 3, 17, 5), (1, 3, 100, 131), (2, 3, 17, 5)]:
        inputs = {"image": normal(*shape)}
        assert_matches(engine.run(inputs), reference(CONV, inputs))


def test_one_shape_fixes_an_input():
    engine = build(MLP, "cpu", shapes={"x": (5, 32), "offset": (5, 8)})
    assert engine.profiles[0]["x"] == ((5, 32),) * 3
    assert_matches(engine.run(mlp_inputs(5)), reference(MLP, mlp_inputs(5)))
    with pytest.raises(burnish.InputError, match="4x32"):
        engine.run(mlp_inputs(4))


def test_run_picks_a_profile_that_fits(device):
    engine = build(MLP, device, shapes=[rows(1, 1, 2), rows(16, 32, 64)])
    assert [profile["x"].opt for profile in engine.profiles] == [(1, 32), (32, 32)]
    for count in (1, 64, 2, 16, 33):
        assert_matches(engine.run(mlp_inputs(count)), reference(MLP, mlp_inputs(count)))
    for count in (3, 65):
        with pytest.raises(burnish.InputError, match=f"{count}x32"):
            engine.run(mlp_inputs(count))


def test_attention_is_fused_when_the_mask_names_its_axes_differently(device):
    model = parse(
        """(float[b,2,n,8] x, float[b2,1,1,n2] mask) => (float[?,2,?,8] y) {
            keys = Transpose<perm = [0, 1, 3, 2]>(x)
            scores = MatMul(x, keys)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            y = MatMul(weights, x)
        }"""
    )
    engine = build(model, device)
    assert [layer.kind for layer in engine.layers()].count("attention") == 1
    for batch, mask_batch, mask_length in [(3, 3, 5), (3, 1, 5), (1, 3, 5), (3, 3, 1)]:
        inputs = {"x": normal(batch, 2, 5, 8), "mask": normal(mask_batch, 1, 1, mask_length)}
        assert_matches(engine.run(inputs), reference(model, inputs))
    with pytest.raises(burnish.InputError, match="does not accept these sizes"):
        engine.run({"x": normal(3, 2, 5, 8), "mask": normal(3, 1, 1, 4)})
