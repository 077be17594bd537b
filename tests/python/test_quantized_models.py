"""What quantization costs published models, on the CPU. `pytest -s` prints each figure."""

import math

import numpy as np
import pytest
import torch

import burnish
import command_line
import published
import real_data
import workloads
from exporting import IMAGE_AXES, TEXT_AXES, export
from graphs import reference_session, relative_error
from hub import model_folder

pytestmark = pytest.mark.pretrained

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPTIONS = {"device": "cpu", "progress": False}


def tokenizer_in(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def labels(run, batches):
    return np.concatenate([run(batch).argmax(-1) for batch in batches])


def quantized_by_onnx_runtime(path, samples, method):
    """Its static quantizer, after the preparation that it asks for, with per-channel weights."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.samples = iter(samples)

        def get_next(self):
            return next(self.samples, None)

    prepared, result = path.with_name("prepared.onnx"), path.with_name(f"{method}.onnx")
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        result,
        Reader(),
        per_channel=True,
        calibrate_method=getattr(quantization.CalibrationMethod, method),
    )
    return reference_session(result)


def test_resnet50_agrees_with_fp32_as_often_as_onnx_runtime(tmp_path):
    name = "microsoft/resnet-50"
    model = published.load("AutoModelForImageClassification", model_folder(name))
    samples = [{"pixel_values": x} for x in real_data.crops(48, seed=1)]
    batches = [{"pixel_values": x} for x in real_data.crops(512, seed=2)]
    wrapped = workloads.FirstOutput(model, ("pixel_values",))
    path = export(wrapped, samples[0], tmp_path / "model.onnx", "script", IMAGE_AXES)

    def labels_of(session):
        return labels(lambda batch: session.run(None, batch)[0], batches)

    expected = labels_of(reference_session(path))
    engine = burnish.build(path, quantize="int8", calibration=samples, **OPTIONS)
    assert (
        sum(layer.dtype.endswith("int8") and layer.kind == "conv" for layer in engine.layers())
        == 52
    )
    ours = np.mean(labels(lambda batch: engine.run(batch)["output"], batches) == expected)
    theirs = {
        method: float(
            np.mean(labels_of(quantized_by_onnx_runtime(path, samples, method)) == expected)
        )
        for method in ("MinMax", "Percentile")
    }
    print(f"\n{name} INT8, top-1 as in FP32: {ours:.3f}; ONNX Runtime's: {theirs}")
    assert ours >= max(theirs.values())


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    folder = model_folder(SST2, "vocab.txt", "tokenizer_config.json")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    names = ("input_ids", "attention_mask")
    sentences = real_data.sentences()[:564]
    encoded = [
        tokenizer(sentences[at : at + 4], padding=True, return_tensors="np")
        for at in range(0, len(sentences), 4)
    ]
    batches = [{name: each[name].astype(np.int64) for name in names} for each in encoded]
    model = workloads.FirstOutput(
        published.load("AutoModelForSequenceClassification", folder), names
    )
    path = export(
        model, batches[0], tmp_path_factory.mktemp("sst2") / "model.onnx", "script", TEXT_AXES
    )
    session = reference_session(path)
    samples, batches = batches[:16], batches[16:]
    return path, samples, batches, labels(lambda batch: session.run(None, batch)[0], batches)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_distilbert_keeps_its_predictions(sentiment, quantize):
    path, samples, batches, expected = sentiment
    engine = burnish.build(path, quantize=quantize, calibration=samples, **OPTIONS)
    kept = np.mean(labels(lambda batch: engine.run(batch)["output"], batches) == expected)
    print(f"\nDistilBERT {quantize}: {kept:.3f} kept; {expected.mean():.2f} are positive")
    assert len(expected) == 500
    assert 0.1 < expected.mean() < 0.9
    assert kept >= 0.98


def overlaps(first, second):
    """Intersection over union, of boxes given by their centres and sizes."""
    low = np.maximum(first[:, :2] - first[:, 2:] / 2, second[:, :2] - second[:, 2:] / 2)
    high = np.minimum(first[:, :2] + first[:, 2:] / 2, second[:, :2] + second[:, 2:] / 2)
    shared = np.maximum(high - low, 0).prod(1)
    return shared / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - shared)


@pytest.fixture(scope="module")
def guarded_detr(tmp_path_factory):
    """Its products in INT8, and each confident box's IoU and score on new scenes."""
    tmp_path = tmp_path_factory.mktemp("detr")
    model, _, _ = published.detr(model_folder("facebook/detr-resnet-50"))
    names = ("astronaut", "chelsea", "coffee", "motorcycle", "camera")

    def scenes(count, seed):
        for pixels in real_data.crops(count, seed, (384, 512), least=0.7, names=names):
            yield {"pixel_values": pixels, "pixel_mask": np.ones((1, 384, 512), np.int64)}

    (tmp_path / "samples").mkdir()
    for number, sample in enumerate(scenes(8, seed=1)):
        np.savez(tmp_path / "samples" / f"{number:02}.npz", **sample)
    path = export(model, sample, tmp_path / "model.onnx", "script")
    search = command_line.json_of(
        "optimize model.onnx -o model.engine --device cpu --quantize int8 --calibration samples "
        "--max-drop 0.05 -O 0",
        cwd=tmp_path,
    )
    engine, session = burnish.load(tmp_path / "model.engine", device="cpu"), reference_session(path)
    found, scores, errors = [], [], []
    for inputs in scenes(25, seed=2):
        wanted, given = session.run(None, inputs), list(engine.run(inputs).values())
        errors.append(max(map(relative_error, given, wanted)))
        before, after = (torch.tensor(x[0][0]).softmax(-1)[:, :-1].numpy() for x in (wanted, given))
        confident = before.max(-1) > 0.9
        found += list(overlaps(wanted[1][0, confident], given[1][0, confident]))
        scores += list(after[confident, before[confident].argmax(-1)])
    codes = sum(x.kind in ("conv", "matmul") and x.dtype.endswith("int8") for x in engine.layers())
    print(
        f"\nDETR: {len(found)} confident boxes, least IoU {min(found):.3f}, least score "
        f"{min(scores):.2f}; {codes} layers in INT8; the drop on new scenes is "
        f"{np.mean(errors):.3f}. {search['search']['verdict']}"
    )
    assert engine.quantization == "int8"
    return codes, found, scores


def test_detr_keeps_its_confident_boxes_through_the_guard(guarded_detr):
    _, found, scores = guarded_detr
    assert len(found) >= 25
    assert min(found) >= 0.9
    assert min(scores) > 0.5


def test_most_of_detr_stays_in_int8_through_the_guard(guarded_detr):
    codes, _, _ = guarded_detr
    assert codes > 100


@pytest.mark.parametrize(("quantize", "limit"), [("int8-weights", 1.01), ("int4-weights", 1.1)])
@torch.no_grad()
def test_gpt2_perplexity(quantize, limit):
    folder = model_folder("openai-community/gpt2", "tokenizer.json")
    model = published.load("AutoModelForCausalLM", folder).eval()
    ids = tokenizer_in(folder).encode(" ".join(real_data.sentences())).ids
    rows = torch.tensor(ids[: 16 * 512]).view(16, 1, 512)

    def perplexity(each):
        losses = [
            torch.nn.functional.cross_entropy(each(row).logits[0, :-1], row[0, 1:]) for row in rows
        ]
        return math.exp(torch.stack(losses).mean())

    fast = burnish.compile(model, {"input_ids": rows[0]}, quantize=quantize, **OPTIONS)
    before, after = perplexity(model), perplexity(fast)
    print(f"\nGPT-2 {quantize}: perplexity {before:.2f} to {after:.2f}, {after / before - 1:+.2%}")
    assert after != before
    assert after <= limit * before
