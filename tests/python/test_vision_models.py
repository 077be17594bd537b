"""Whole networks from torchvision and timm, with random weights and small inputs."""

import numpy as np
import pytest
import torch

import burnish
import workloads
from exporting import EXPORTERS, export
from graphs import TOLERANCES, normal, references, relative_error, worst_error

pytestmark = pytest.mark.full_size


class Whole(torch.nn.Module):
    """Takes its inputs as *args, and gives a segmentation's main output alone."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        result = self.model(*inputs)
        return result["out"] if isinstance(result, dict) else result


def create(name):
    import timm
    from torchvision import models

    if name == "r2plus1d_18":
        return models.video.r2plus1d_18()
    if name == "deeplabv3":
        return models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return timm.create_model(name)


# The first shape is the example. Every axis on which the two differ is dynamic.
SHAPES = {
    "r2plus1d_18": [(2, 3, 4, 32, 32), (1, 3, 5, 40, 28)],
    "deeplabv3": [(2, 3, 64, 64), (1, 3, 49, 75)],
    "efficientnet_b0": [(2, 3, 96, 96), (1, 3, 70, 113)],
}


def prepare(name, exporter, dynamic, path):
    torch.manual_seed(0)
    model = Whole(create(name)).requires_grad_(False)
    example, other = SHAPES[name]
    workloads.settle_batch_norms(model, torch.randn(8, *example[1:]))
    axes = {i: f"axis{i}" for i, size in enumerate(example) if size != other[i]}
    batches = [{"x": normal(*shape)} for shape in SHAPES[name][: 1 + dynamic]]
    export(model, batches[0], path, exporter, axes if dynamic else None)
    return batches


@pytest.fixture(
    scope="module",
    params=[(name, exporter) for name in SHAPES for exporter in EXPORTERS],
    ids="-".join,
)
def network(request, tmp_path_factory):
    """The older exporter's file has dynamic sizes, and the newer one's has fixed ones."""
    name, exporter = request.param
    folder = tmp_path_factory.mktemp(name)
    path = folder / "model.onnx"
    batches = prepare(name, exporter, exporter == "script", path)
    yield f"{name} ({exporter})", path, batches, references(path, batches)
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_network_matches_onnx_runtime(network, device, precision):
    name, path, batches, expected = network
    engine = burnish.build(path, device=device, precision=precision, optimization_level=1)
    error = worst_error(engine, batches * 3, expected * 3)
    print(f"\n{name} {precision} on {engine.device}: relative L2 error {error:.1e}")
    # DeepLabV3's random layers amplify rounding four times as much as the others, in FP32 too.
    assert error <= TOLERANCES[precision] * (4 if precision == "fp16" and "deeplab" in name else 1)


def pictures():
    shapes = [(3, 96, 120), (3, 150, 101)]
    return [{"image": np.random.default_rng(0).random(shape, np.float32)} for shape in shapes]


def export_detector(path, dynamic):
    from torchvision.models import detection

    torch.manual_seed(0)
    model = detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=7,
        min_size=160,
        max_size=256,
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=40,
        box_detections_per_img=25,
    ).requires_grad_(False)
    workloads.settle_batch_norms(model.backbone, torch.randn(4, 3, 96, 96))
    # Fresh heads give every box nearly the same score, which would leave their order to rounding.
    model.rpn.head.cls_logits.weight *= 20
    model.rpn.head.bbox_pred.weight *= 5
    model.roi_heads.box_predictor.cls_score.weight *= 10
    return export_pictures(model, path, dynamic, ["boxes", "labels", "scores"])


def export_pictures(model, path, dynamic, outputs):
    """torch.export cannot trace torchvision's detectors, so they need the older exporter."""
    torch.onnx.export(
        model.eval(),
        ([torch.from_numpy(pictures()[0]["image"])],),
        str(path),
        input_names=["image"],
        output_names=outputs,
        dynamic_axes={"image": {1: "height", 2: "width"}} if dynamic else None,
        dynamo=False,
    )
    return pictures()[: 1 + dynamic]


@pytest.fixture(scope="module", params=[False, True], ids=["static", "dynamic"])
def detector(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "model.onnx"
    batches = export_detector(path, request.param)
    # A change of the input far above rounding must change no decision, or the test would be luck.
    nudged = [{"image": b["image"] + 2e-5 * normal(*b["image"].shape)} for b in batches]
    results = references(path, batches + nudged)
    for expected, moved in zip(results, results[len(batches) :], strict=False):
        assert len(expected["labels"]) >= 10
        assert relative_error(moved["boxes"], expected["boxes"]) < 1e-3
    yield path, batches, results[: len(batches)]
    path.unlink()


def test_faster_r_cnn_finds_the_same_objects(detector, device):
    path, batches, expected = detector
    engine = burnish.build(path, device=device, optimization_level=1)
    error = worst_error(engine, batches * 3, expected * 3)
    print(f"\nfaster_r_cnn on {engine.device}: relative L2 error {error:.1e}")
    assert error <= TOLERANCES["fp32"]


@pytest.mark.parametrize(("threshold", "count"), [(0.05, 5), (1.5, 0)], ids=["some", "none"])
def test_mask_r_cnn_pastes_any_number_of_masks(device, tmp_path, threshold, count):
    from torchvision.models import detection

    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
    )
    model = detection.MaskRCNN(
        backbone,
        num_classes=5,
        min_size=128,
        max_size=200,
        rpn_pre_nms_top_n_test=30,
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=5,
        box_score_thresh=threshold,
    ).requires_grad_(False)
    workloads.settle_batch_norms(model.backbone, torch.randn(4, 3, 96, 96))
    model.rpn.head.cls_logits.weight *= 20
    model.roi_heads.box_predictor.cls_score.weight *= 10
    path = tmp_path / "model.onnx"
    batches = export_pictures(model, path, True, ["boxes", "labels", "scores", "masks"])
    expected = references(path, batches)
    assert [len(result["masks"]) for result in expected] == [count, count]
    engine = burnish.build(path, device=device, optimization_level=0)
    assert worst_error(engine, batches, expected) <= TOLERANCES["fp32"]
