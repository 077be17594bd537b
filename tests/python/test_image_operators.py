"""Resizing, sampling, pooling and the convolutions, in forms that ONNX's node tests leave out."""

import itertools

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import burnish
from graphs import TOLERANCES, normal, parse, reference, relative_error

SHAPES = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def floats(*values):
    return np.array(values, np.float32)


def node(op, *inputs, outputs=1, **attributes):
    """An input is a graph input's name, an array to store, or None."""
    return op, inputs, outputs, attributes


def model_of(nodes, feeds, dynamic=(), opset=21):
    """Every output of every node is an output. The `dynamic` axes of "x" are symbols."""
    protos, weights, results = [], [], []
    for number, (op, inputs, outputs, attributes) in enumerate(nodes):
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                weights.append(numpy_helper.from_array(value, f"w{len(weights)}"))
            names.append(weights[-1].name if isinstance(value, np.ndarray) else value or "")
        made = [f"y{number}_{index}" for index in range(outputs)]
        protos.append(helper.make_node(op, names, made, **attributes))
        results += [helper.make_empty_tensor_value_info(name) for name in made]
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(value.dtype),
            [f"x{i}" if name == "x" and i in dynamic else n for i, n in enumerate(value.shape)],
        )
        for name, value in feeds.items()
    ]
    graph = helper.make_graph(protos, "model", ports, results, weights)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def onnx_reference(model, feeds):
    values = ReferenceEvaluator(model).run(None, feeds)
    return {port.name: value for port, value in zip(model.graph.output, values, strict=True)}


def check(device, nodes, *batches, dynamic=False, opset=21, oracle=reference):
    """A dynamic engine serves all the batches, and a static one the first."""
    axes = [0, *range(2, batches[0]["x"].ndim)] if dynamic else []
    model = model_of(nodes, batches[0], axes, opset)
    engine = burnish.build(model, device=device, optimization_level=0)
    wrong = []
    for feeds in batches if dynamic else batches[:1]:
        outputs = engine.run(feeds)
        for name, expected in oracle(model, feeds).items():
            actual = outputs[name]
            same = actual.shape == expected.shape and actual.dtype == expected.dtype
            limit = 1e-5 if expected.dtype.kind == "f" else 0
            if not same or not relative_error(actual, expected) <= limit:
                op, inputs, _, attributes = nodes[int(name[1:].split("_")[0])]
                small = [v for v in inputs if np.size(v) <= 8]
                wrong.append(f"{name}: {op} {attributes} {small} on {feeds['x'].shape}")
    assert not wrong, "\n".join(wrong)


IMAGES = [{"x": normal(2, 3, 7, 10)}, {"x": normal(1, 3, 14, 6)}]
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
TRANSFORMS += ["align_corners", "asymmetric"]


def resizes(targets, **attributes):
    return [
        node("Resize", "x", None, *([t] if t.dtype.kind == "f" else [None, t]), **attributes)
        for t in targets
    ]


@SHAPES
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_resize_follows_each_mode(device, transform, dynamic):
    shared = {"coordinate_transformation_mode": transform, "axes": [2, 3]}
    targets = [floats(2, 3), floats(0.63, 1.5), np.array([6, 14]), np.array([1, 4])]
    nodes = resizes(targets, mode="linear", **shared) + resizes(
        targets[1:3], mode="cubic", **shared
    )
    for rounding in ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]:
        nodes += resizes(targets[:3], nearest_mode=rounding, **shared)
    check(device, nodes, *IMAGES, dynamic=dynamic)


def test_a_tie_survives_the_rounding_of_the_scale(device):
    nodes = resizes([np.array([37, 1])], axes=[2, 3])
    nodes += resizes([floats(0.3, 1)], axes=[2, 3], nearest_mode="round_prefer_ceil")
    check(device, nodes, {"x": normal(1, 2, 26, 1)})


@SHAPES
def test_resize_smooths_crops_and_keeps_proportions(device, dynamic):
    nodes = []
    for mode, exclude in [("linear", 0), ("cubic", 0), ("cubic", 1)]:
        options = {"mode": mode, "exclude_outside": exclude, "antialias": 1, "axes": [3, 2]}
        nodes += resizes([floats(0.3125, 1.5), np.array([4, 2])], **options)
    for policy in ["not_larger", "not_smaller"]:
        options = {"keep_aspect_ratio_policy": policy, "axes": [2, 3]}
        nodes += resizes([np.array([3, 4])], mode="linear", antialias=1, **options)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = floats(0.2, -0.3, 0.9, 1.13)
    nodes += [
        node("Resize", "x", roi, None, np.array(size), mode=mode, axes=[2, 3], **crop)
        for mode, size in [("nearest", [7, 10]), ("linear", [1, 9]), ("cubic", [5, 4])]
    ]
    nodes += resizes([floats(2, 1.5, 1, 0.5), floats(1, 2, 2, 2)], mode="linear")
    check(device, nodes, *IMAGES, dynamic=dynamic, oracle=onnx_reference)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_old_forms_of_resize(device, op, opset):
    factors = [[1, 1, 2, 2.5], [1, 1, 0.6, 0.75]][: 2 if op == "Resize" else 1]
    nodes = [
        node(op, "x", mode=mode, scales=[float(s) for s in scales])
        if opset == 7
        else node(op, "x", floats(*scales), mode=mode)
        for mode, scales in itertools.product(["nearest", "linear"], factors)
    ]
    check(device, nodes, *IMAGES, dynamic=True, opset=opset)


def test_resize_reads_scales_and_sizes_during_the_run(device):
    nodes = [
        node("Resize", "x", floats(), "scales", mode="linear"),
        node("Resize", "x", floats(), floats(), "sizes", mode="nearest"),
    ]
    batches = [
        IMAGES[0] | {"scales": floats(1, 1, 1.3, 0.7), "sizes": np.array([2, 3, 9, 4])},
        IMAGES[1] | {"scales": floats(1, 1, 0.5, 3), "sizes": np.array([1, 3, 2, 11])},
    ]
    check(device, nodes, *batches, dynamic=True, opset=11)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_resized_integers_are_rounded_and_stay_in_range(device, dtype):
    x = np.where(normal(1, 1, 5, 6) > 0, np.iinfo(dtype).max, 3).astype(dtype)
    nodes = resizes([floats(1, 1, 1, 2)], mode="cubic") + resizes([floats(1, 1, 1.5, 2)])
    check(device, nodes, {"x": x}, oracle=onnx_reference)


def test_coordinates_are_not_narrowed_in_an_fp16_engine(device):
    model = parse(
        """(float[1,8,2,w] x, float[1,8,1,50] seed) => (float[1,8,2,v] y, float[1,8,1,50] z) {
            features = Conv(x, mix)
            y = Resize<mode = "linear">(features, , scales)
            flow = Conv(seed, pick)
            grid = Transpose<perm = [0, 2, 3, 1]>(flow)
            narrow = Slice(features, zero, width, last)
            fixed = Reshape(narrow, shape)
            z = GridSample(fixed, grid)
        }""",
        mix=normal(8, 8, 1, 1),
        pick=np.eye(2, 8, dtype=np.float32).reshape(2, 8, 1, 1),
        scales=floats(1, 1, 1, 1.25),
        zero=np.array([0]),
        width=np.array([250]),
        last=np.array([3]),
        shape=np.array([1, 8, 2, 250]),
    )
    seed = np.tanh(normal(1, 8, 1, 50)).astype(np.float16).astype(np.float32)
    feeds = {"x": normal(1, 8, 2, 3001), "seed": seed}
    shapes = {"x": ((1, 8, 2, 250), (1, 8, 2, 3001), (1, 8, 2, 4000))}
    engine = burnish.build(
        model, device=device, precision="fp16", shapes=shapes, optimization_level=0
    )
    outputs = engine.run(feeds)
    for name, expected in reference(model, feeds).items():
        assert relative_error(outputs[name], expected) <= TOLERANCES["fp16"] / 2, name


def transposed(size, group=1, filters=3, **attributes):
    weight = normal(4, filters, *size)
    return node("ConvTranspose", "x", weight, normal(filters * group), group=group, **attributes)


@SHAPES
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(device, rank, dynamic):
    def cut(*values):
        return list(values[:rank])

    nodes = [
        transposed(cut(2, 2, 2), strides=cut(2, 2, 2)),
        transposed(cut(4, 3, 1), 2, strides=cut(2, 2, 3), pads=cut(1, 1, 0) + cut(1, 0, 0)),
        transposed(cut(3, 3, 2), strides=cut(3, 2, 2), output_padding=cut(2, 1, 1)),
        transposed(cut(3, 2, 3), dilations=cut(2, 3, 1), pads=cut(3, 0, 1) + cut(0, 2, 1)),
        transposed(cut(3, 2, 2), 2, dilations=cut(2, 2, 3), strides=cut(3, 2, 1)),
        transposed(cut(4, 4, 2), 4, 1, strides=cut(2, 2, 1), pads=cut(5, 1, 0) + cut(0, 1, 0)),
        transposed(cut(5, 3, 2), strides=cut(2, 2, 1), auto_pad="SAME_UPPER"),
        transposed(cut(5, 3, 2), strides=cut(2, 2, 1), auto_pad="SAME_LOWER"),
        transposed(cut(3, 3, 2), strides=cut(2, 3, 2), output_shape=cut(8, 8, 4)),
    ]
    batches = [{"x": normal(2, 4, *cut(4, 5, 2))}, {"x": normal(1, 4, *cut(7, 3, 3))}]
    check(device, nodes, *batches, dynamic=dynamic)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batch_norm_after_a_transposed_convolution(device, precision):
    model = parse(
        """(float[n,4,h,w] x) => (float[n,4,a,b] y) {
            up = ConvTranspose<strides = [2, 2], group = 2>(x, weight, bias)
            normed = BatchNormalization(up, scale, shift, mean, variance)
            y = Relu(normed)
        }""",
        weight=normal(4, 2, 2, 2),
        variance=1 + normal(4) ** 2,
        **{name: normal(4, seed=i) for i, name in enumerate(["bias", "scale", "shift", "mean"])},
    )
    feeds = {"x": normal(2, 4, 3, 5)}
    engine = burnish.build(model, device=device, precision=precision, optimization_level=0)
    error = relative_error(engine.run(feeds)["y"], reference(model, feeds)["y"])
    assert error <= TOLERANCES[precision]


def test_fused_convolution(device):
    activations = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.1]}
    activations |= {"Clip": [-1.0, 0.5], "HardSigmoid": [0.3, 0.4]}
    inputs = ["x", normal(3, 3, 3, 3), normal(3)]
    shared = {"domain": "com.microsoft", "pads": [1] * 4}
    nodes = [
        node("FusedConv", *inputs, activation=name, activation_params=values or None, **shared)
        for name, values in activations.items()
    ]
    nodes.append(node("FusedConv", *inputs, "x", activation="Relu", **shared))
    check(device, nodes, IMAGES[0])


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (6, 2)])
def test_deformable_convolution_matches_torchvision(device, groups, offset_groups):
    from torchvision.ops import deform_conv2d

    weight, bias = normal(6, 6 // groups, 2, 3), normal(6)
    feeds = {
        "x": normal(2, 6, 7, 8),
        "offset": 2 * normal(2, offset_groups * 12, 4, 4),
        "mask": normal(2, offset_groups * 6, 4, 4),
    }

    def oracle(_, feeds):
        x, offset, mask, w, b = map(torch.from_numpy, [*feeds.values(), weight, bias])
        return {"y0_0": deform_conv2d(x, offset, w, b, (2, 1), (1, 0), (1, 2), mask).numpy()}

    sliding = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    inputs = ["x", weight, "offset", bias, "mask"]
    nodes = [node("DeformConv", *inputs, group=groups, offset_group=offset_groups, **sliding)]
    check(device, nodes, feeds, oracle=oracle)


@pytest.mark.parametrize("plane", [(5, 6), (1, 2), (3, 4, 2)], ids=str)
def test_grid_sample_matches_pytorch(device, plane):
    modes = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
    forms = list(
        itertools.product(list(modes)[: 5 - len(plane)], ["zeros", "border", "reflection"], [0, 1])
    )

    def oracle(_, feeds):
        x, grid = map(torch.from_numpy, feeds.values())
        return {
            f"y{i}_0": torch.nn.functional.grid_sample(x, grid, modes[m], p, bool(a)).numpy()
            for i, (m, p, a) in enumerate(forms)
        }

    nodes = [
        node("GridSample", "x", "grid", mode=m, padding_mode=p, align_corners=a)
        for m, p, a in forms
    ]
    feeds = {"x": normal(2, 3, *plane), "grid": 1.5 * normal(2, *[4] * len(plane), len(plane))}
    check(device, nodes, feeds, dynamic=len(plane) == 3, oracle=oracle)


BOXES = floats(
    [0, 0, 9, 6], [2.2, 1.3, 2.4, 1.4], [-4, -3, 5.5, 4.1], [6, 3, 30, 19], [-300, -70, 200, 90]
)


@SHAPES
def test_regions_of_interest(device, dynamic):
    forms = itertools.product(["avg", "max"], [0, 2], ["half_pixel", "output_half_pixel"])
    nodes = [
        node(
            "RoiAlign",
            *["x", "boxes", "images"],
            mode=mode,
            sampling_ratio=ratio,
            coordinate_transformation_mode=transform,
            output_height=2,
            output_width=3,
            spatial_scale=0.9,
        )
        for mode, ratio, transform in forms
    ]
    nodes.append(node("MaxRoiPool", "x", "rois", pooled_shape=[2, 3], spatial_scale=0.9))

    def feeds(image, boxes):
        images = np.arange(len(boxes)) % len(image["x"])
        rois = np.concatenate([images[:, None].astype(np.float32), boxes], 1)
        return image | {"boxes": boxes, "images": images, "rois": rois}

    check(device, nodes, feeds(IMAGES[0], BOXES), feeds(IMAGES[1], BOXES / 9), dynamic=dynamic)


def test_roi_align_ignores_what_lies_beside_a_small_region(device):
    # The large region sets how many elements each bin visits.
    x = normal(1, 2, 12, 12)
    x[..., 4, 4] = np.inf
    boxes = floats([1, 1, 2.5, 2.5], [6, 6, 11.5, 12])
    nodes = [node("RoiAlign", "x", "boxes", np.array([0, 0]))]
    check(device, nodes, {"x": x, "boxes": boxes})


@SHAPES
def test_group_norm_as_exported_after_a_convolution(device, dynamic):
    nodes = [
        node("Conv", "x", normal(6, 3, 1, 1)),
        node("Shape", "y0_0"),
        node("Reshape", "y0_0", np.array([0, 2, -1])),
        node("InstanceNormalization", "y2_0", floats(1, 2), floats(0, 1)),
        node("Reshape", "y3_0", "y1_0"),
    ]
    check(device, nodes, *IMAGES, dynamic=dynamic)


def test_roi_align_takes_any_number_of_regions(device):
    model = parse(
        """(float[1,3,14,6] x, float[n,4] all) => (float[m,3,2,2] y) {
            wide = Slice(all, one, last, zero)
            count = Shape<end = 1>(wide)
            images = ConstantOfShape<value = int64[1] {0}>(count)
            y = RoiAlign<output_height = 2, output_width = 2>(x, wide, images)
        }""",
        zero=np.array([0]),
        one=np.array([1]),
        last=np.array([99]),
    )
    engine = burnish.build(model, device=device, optimization_level=0)
    for count in [3, 1, 5]:
        feeds = IMAGES[1] | {"all": BOXES[:count]}
        assert relative_error(engine.run(feeds)["y"], reference(model, feeds)["y"]) <= 1e-5


@pytest.mark.parametrize(("axis", "shape"), [(0, [2, 4, 5]), (0, [2, 3, 5]), (1, [3, 2, 5])])
def test_regions_are_scattered_by_an_expanded_index(device, axis, shape):
    rows = np.expand_dims([2, -3], [1 - axis, 2])
    nodes = [node("Expand", "rows", np.array(shape))]
    nodes += [
        node("ScatterElements", "x", "y0_0", normal(*shape, seed=1), axis=axis, reduction=kind)
        for kind in ["none", "add"]
    ]
    check(device, nodes, {"x": normal(3, 4, 5), "rows": rows})


WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [3, 2], "dilations": [2, 3], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@SHAPES
def test_pools(device, dynamic):
    nodes = [node("GlobalLpPool", "x", p=3), node("LRN", "x", size=3, alpha=0.5)]
    nodes.append(node("LRN", "x", size=5, alpha=0.5, beta=0.6, bias=2.0))
    for window in WINDOWS:
        nodes += [node("LpPool", "x", p=p, **window) for p in (1, 2)]
        nodes += [node("AveragePool", "x", count_include_pad=c, **window) for c in (0, 1)]
    check(device, nodes, *IMAGES, dynamic=dynamic)


@SHAPES
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_max_pool_gives_the_first_of_equal_places(device, dtype, dynamic):
    nodes = [
        node("MaxPool", "x", outputs=2, storage_order=order, **window)
        for window, order in itertools.product(WINDOWS, [0, 1])
    ]
    batches = [{"x": (np.round(image["x"]) - 3).astype(dtype)} for image in IMAGES]
    check(device, nodes, *batches, dynamic=dynamic)


def test_blocks_and_crops_of_any_size(device):
    nodes = [node("DepthToSpace", "x", blocksize=2, mode=mode) for mode in ["DCR", "CRD"]]
    nodes += [node("SpaceToDepth", "x", blocksize=2)]
    nodes += [node("CenterCropPad", "x", np.array([5, 7]), axes=[-1, 2])]
    batches = [{"x": normal(2, 8, 4, 10)}, {"x": normal(1, 8, 12, 2)}]
    check(device, nodes, *batches, dynamic=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("Resize", "x", None, floats(1, 2, 2)), r"scales has the shape \[3\].*\[4\]"),
        (node("Resize", "x", None, floats(1, 1, -2, 2)), "a scale is -2"),
        (node("Resize", "x"), "neither scales nor sizes"),
        (node("Resize", "x", None, floats(2, 2), axes=[3, -1]), "listed twice"),
        (node("ConvTranspose", "x", normal(4, 2, 3, 3)), r"input has the shape \[2,3,7,10\]"),
        (node("ConvTranspose", "x", normal(3, 2, 3, 3), strides=[0, 1]), "at least 1"),
        (node("Conv", "x", normal(4, 3, 3, 3), normal(5)), "bias has the shape"),
        (node("MaxPool", "x", kernel_shape=[2, 2], auto_pad="SAME"), "use NOTSET"),
        (node("GridSample", "x", normal(2, 4, 4, 3)), "grid has the shape"),
        (node("SpaceToDepth", "x", blocksize=2), "not a multiple of 2"),
    ],
)
def test_a_bad_node_is_refused_with_its_cause(bad, message):
    model = model_of([bad], IMAGES[0])
    with pytest.raises(burnish.InputError, match=message):
        burnish.build(model, device="cpu")
