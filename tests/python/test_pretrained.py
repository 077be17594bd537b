"""Published weights on real photos and sentences. `pytest -s` prints each error."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

import burnish
import published
import workloads
from exporting import EXPORTERS, IMAGE_AXES, TEXT_AXES, as_tensors, export
from graphs import TOLERANCES, references, relative_error, worst_error
from hub import fetch, model_folder

pytestmark = pytest.mark.pretrained

MINILM = "Xenova/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
RESNET = "microsoft/resnet-50"
PIPER = "rhasspy/piper-voices"
VIT = "google/vit-base-patch16-224"

# Each model's own mean and standard deviation.
NORMALIZATIONS = {RESNET: ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), VIT: (0.5, 0.5)}

SENTENCES = [
    "The train to Lisbon leaves at half past nine.",
    "Yes.",
    "After three weeks of rain the river rose above the old stone bridge, and the farmers on the "
    "eastern bank moved their cattle up to the chapel, where they waited for the water to fall.",
    "Can you recommend a good book about the history of mathematics?",
]


def sentence_batches(tokenizer_file, names):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    groups = [tokenizer.encode_batch(group) for group in (SENTENCES, SENTENCES[:2], SENTENCES[3:])]
    return [
        {name: np.array([getattr(row, fields[name]) for row in group]) for name in names}
        for group in groups
    ]


def photo_batches(mean, deviation):
    from skimage import data, transform

    photos = [data.chelsea(), data.coffee(), data.rocket()]
    resized = np.stack([transform.resize(photo, (224, 224)) for photo in photos])
    pixels = ((resized - mean) / deviation).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return [{"pixel_values": pixels}, {"pixel_values": pixels[1:2]}]


@pytest.fixture(
    scope="module",
    params=[(name, exporter) for name in (RESNET, VIT, BERT) for exporter in EXPORTERS],
    ids=lambda param: f"{param[0].split('/')[1]}-{param[1]}",
)
def exported(request, tmp_path_factory):
    name, exporter = request.param
    source = model_folder(name)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == BERT:
        model, axes = transformers.AutoModel.from_pretrained(source), TEXT_AXES
        batches = sentence_batches(fetch(name, "tokenizer.json"), ["input_ids", "attention_mask"])
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(source)
        batches, axes = photo_batches(*NORMALIZATIONS[name]), IMAGE_AXES
    model = workloads.FirstOutput(model, tuple(batches[0]))
    folder = tmp_path_factory.mktemp("exported")
    path = export(model, batches[0], folder / "model.onnx", exporter, axes)
    yield f"{name} ({exporter})", model, path, batches, references(path, batches)
    shutil.rmtree(folder)


@torch.no_grad()
def pytorch_fp16_error(model, batches, expected):
    half = copy.deepcopy(model).half()
    errors = []
    for inputs, wanted in zip(batches, expected, strict=True):
        output = half(*(x.half() if x.is_floating_point() else x for x in as_tensors(inputs)))
        errors.append(relative_error(output.numpy(), wanted["output"]))
    return max(errors)


def measure(title, path, batches, expected, device, precision):
    engine = burnish.build(path, device=device, precision=precision, progress=False)
    error = worst_error(engine, batches, expected)
    print(f"\n{title} {precision} on {engine.device}: relative L2 error {error:.1e}")
    return error


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_exported_model_matches_onnx_runtime(exported, device, precision):
    title, model, path, batches, expected = exported
    error = measure(title, path, batches, expected, device, precision)
    limit = TOLERANCES[precision]
    if precision == "fp16" and error > limit:
        limit = pytorch_fp16_error(model, batches, expected)
        print(f"PyTorch's own FP16: {limit:.1e}")
    assert error <= limit


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_minilm_matches_onnx_runtime(pytestconfig, device, precision):
    folder = pytestconfig.getoption("--minilm")
    path, tokenizer = (
        folder / file if folder else fetch(MINILM, file)
        for file in ("onnx/model.onnx", "tokenizer.json")
    )
    batches = sentence_batches(tokenizer, ["input_ids", "attention_mask", "token_type_ids"])
    error = measure(MINILM, path, batches, references(path, batches), device, precision)
    assert error <= TOLERANCES[precision]


@pytest.fixture(
    scope="module",
    # The script exporter has no form of torch.diff, which Whisper's decoder calls.
    params=[
        f"{name}-{exporter}"
        for name in published.MODELS
        for exporter in EXPORTERS
        if (name, exporter) != ("whisper_decoder", "script")
    ],
)
def published_model(request, pytestconfig, tmp_path_factory):
    name, exporter = request.param.split("-")
    repository, prepare = published.MODELS[name]
    model, batches, axes = prepare(model_folder(repository))
    kept = pytestconfig.getoption("--exports")
    folder = kept / request.param if kept else tmp_path_factory.mktemp("published")
    path = folder / "model.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(model, batches[0], path, exporter, axes)
    yield request.param, path, batches, references(path, batches)
    if not kept:
        shutil.rmtree(folder)


def test_published_model_matches_onnx_runtime(published_model, device):
    assert measure(*published_model, device, "fp32") <= TOLERANCES["fp32"]


def test_piper_voice_matches_onnx_runtime(device):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = fetch(PIPER, voice)
    numbers = json.loads(fetch(PIPER, f"{voice}.json").read_text("utf-8"))["phoneme_id_map"]
    batches = []
    for phonemes, pace in [("həlˈoʊ wˈɜːld.", 1), ("ðə tɹˈeɪn lˈiːvz æt hˈæf pˈæst nˈaɪn.", 1.2)]:  # noqa: RUF001
        ids = [numbers[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
        batches.append(
            {
                "input": np.array([ids]),
                "input_lengths": np.array([len(ids)]),
                "scales": np.array([0, pace, 0], np.float32),  # The other two scale the noise.
            }
        )
    error = measure(PIPER, path, batches, references(path, batches), device, "fp32")
    assert error <= TOLERANCES["fp32"]
