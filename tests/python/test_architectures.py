"""ResNet, ViT and BERT with random weights: cut down on every device, and whole on the GPU."""

import functools

import numpy as np
import pytest
import torch

import burnish
import workloads
from exporting import IMAGE_AXES, TEXT_AXES, as_tensors, export
from graphs import TOLERANCES, normal, references, worst_error

ENCODER = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "initializer_range": 0.08,  # Large enough that attention is far from uniform.
}


def images(batch):
    return {"pixel_values": normal(batch, 3, 64, 64)}


def sentences(batch, length):
    rng = np.random.default_rng(length)
    lengths = rng.integers((length + 1) // 2, length + 1, (batch, 1))
    return {
        "input_ids": rng.integers(0, 500, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
    }


def create(name):
    import transformers as hf

    if name == "resnet":
        config = hf.ResNetConfig(
            embedding_size=32, hidden_sizes=[64, 128], depths=[2, 1], num_labels=10
        )
        return hf.ResNetForImageClassification(config)
    if name == "vit":
        config = hf.ViTConfig(image_size=64, patch_size=16, num_labels=10, **ENCODER)
        return hf.ViTForImageClassification(config)
    return hf.BertModel(hf.BertConfig(vocab_size=500, **ENCODER), add_pooling_layer=False)


@pytest.fixture(scope="session")
def cut_down(tmp_path_factory):
    """Gives a model's file, batches and expected outputs. The first batch is the example."""

    @functools.cache
    def prepare(name, dynamic):
        if name == "bert":
            batches, axes = [sentences(3, 40), sentences(1, 1), sentences(5, 77)], TEXT_AXES
        else:
            batches, axes = [images(3), images(1), images(5)], IMAGE_AXES
        torch.manual_seed(0)
        model = workloads.FirstOutput(create(name), tuple(batches[0])).requires_grad_(False)
        for vector in (p for p in model.parameters() if p.dim() == 1):
            vector += 0.1 * torch.randn_like(vector)
        workloads.settle_batch_norms(model, as_tensors(batches[0])[0])
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        export(model, batches[0], path, "script", axes if dynamic else None)
        batches = batches if dynamic else batches[:1]
        return path, batches, references(path, batches)

    return prepare


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ["resnet", "vit", "bert"])
def test_cut_down_model_matches_onnx_runtime(cut_down, device, name, dynamic, precision):
    path, batches, expected = cut_down(name, dynamic)
    shapes = None
    if dynamic:
        shapes = {key: [batches[i][key].shape for i in (1, 0, 2)] for key in batches[0]}
    level = (1 if precision == "fp16" else 0) + (0 if dynamic else 1)
    engine = burnish.build(
        path, device=device, precision=precision, shapes=shapes, optimization_level=level
    )
    # A GPU engine launches a new shape directly, then captures it, then replays it.
    assert worst_error(engine, batches * 3, expected * 3) <= TOLERANCES[precision]


def test_one_bert_engine_is_right_at_200_shapes(cut_down, device):
    path, example, _ = cut_down("bert", True)
    shapes = dict.fromkeys(example[0], ((1, 1), (4, 32), (10, 140)))
    engine = burnish.build(
        path, device=device, precision="fp16", shapes=shapes, optimization_level=1
    )
    batches = [sentences(batch, length) for batch in range(1, 11) for length in range(1, 140, 7)]
    assert len(batches) == 200
    assert worst_error(engine, batches, references(path, batches)) <= TOLERANCES["fp16"]


@pytest.fixture(scope="module", params=["resnet50-b1", "vit-b16-b1", "bert-base-b1"])
def whole(request, tmp_path_factory):
    model, example = workloads.load(request.param, "cpu", torch.float32)
    inputs = {f"input{index}": value.numpy() for index, value in enumerate(example)}
    path = export(model, inputs, tmp_path_factory.mktemp("whole") / "model.onnx", "script")
    yield request.param, path, [inputs], references(path, [inputs])
    path.unlink()


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whole_model_matches_onnx_runtime(whole, precision):
    name, path, batches, expected = whole
    engine = burnish.build(path, device="cuda", precision=precision, progress=False)
    error = worst_error(engine, batches * 3, expected * 3)
    print(f"\n{name} {precision} on {engine.device}: relative L2 error {error:.1e}")
    assert error <= TOLERANCES[precision]
