"""optimize_model on PyTorch objects, against the same objects in eager PyTorch."""

import copy
import gc
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, TensorDataset

import burnish
import diffusion
from burnish._speedster import metrics, search, settings, torch_subject
from burnish._speedster.placement import twin_on
from burnish._speedster.samples import Sample
from tiny_transformers import TEXT, WIDE, assert_same_tokens, make, padded, tokens

QUICK = {"optimization_level": 0, "progress": False}
TEXTS = ["a b c", "b c a a", "c c", "a b a b c", "b a c", "c a b b"]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each candidate is faster than the one before, and the original takes what a test says."""
    state = {"original": 9.0, "engine": 8.0}

    def latency(self, model):
        if model is self._subject.original:
            return state["original"]
        state["engine"] /= 2
        return state["engine"]

    monkeypatch.setattr(search._Search, "_latency", latency)
    return state


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(32, 4)

    def forward(self, x, bias):
        return self.head(self.body(x)) + bias


class Branching(nn.Module):
    def forward(self, x, bias):
        return x[:, :4] + bias if x.sum() > 0 else bias


def inputs(rows=4, device="cpu"):
    return torch.randn(rows, 16, device=device), torch.randn(rows, 4, device=device)


def pairs():
    return [(inputs(), torch.randint(4, (4,))) for _ in range(6)]


def optimize(model, data, device="cpu", **options):
    return burnish.optimize_model(model, data, device=device, **(QUICK | options))


def comparison(model):
    (network,) = burnish.optimization_report(model).networks
    return network


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert (
        actual.cpu() - expected.cpu()
    ).float().norm() <= tolerance * expected.cpu().float().norm()


def assert_untouched(model, before):
    assert model.training == before.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_speedster_script(device, tmp_path):
    model = Classifier()
    before = copy.deepcopy(model)
    batch, allowed_tf32 = {0: "batch"}, torch.backends.cudnn.allow_tf32
    fast = optimize(
        model,
        (pair for pair in pairs()),
        device,
        metric_drop_ths=0.05,
        dynamic_info={"inputs": [batch, batch], "outputs": [batch]},
        ignore_compilers=["tvm"],
    )
    assert_untouched(model, before)
    assert torch.backends.cudnn.allow_tf32 == allowed_tf32
    assert isinstance(fast, burnish.CompiledModule)
    assert comparison(fast).chosen.technique == "fp16"
    for rows in (1, 9):
        x, bias = inputs(rows)
        assert_close(fast(x, bias=bias), before.eval()(x, bias), 5e-3)
    burnish.save_model(fast, tmp_path)
    assert torch.equal(burnish.load_model(tmp_path)(x, bias), fast(x, bias))


def test_a_data_loader_with_a_short_last_batch(device):
    model = Classifier().eval().to(device)
    x, bias = inputs(22, device)
    labels = model(x, bias).argmax(-1)
    loader = DataLoader(TensorDataset(x, bias, labels), batch_size=4)
    fast = optimize(model, loader, device, metric="accuracy", metric_drop_ths=0.1)
    assert comparison(fast).candidates[0].metric_drop == 0
    assert_close(fast(x, bias), model(x, bias), 5e-3)


def test_the_original_comes_back_if_nothing_is_faster(clock, tmp_path, capsys):
    clock["original"] = 1e-3
    model = Classifier().eval()
    assert optimize(model, pairs(), metric_drop_ths=0) is model
    assert "No candidate was faster" in capsys.readouterr().out
    burnish.save_model(model, tmp_path)
    example = inputs()
    loaded = burnish.load_model(tmp_path)
    assert not loaded.engines
    assert_close(loaded(*example), model(*example), 1e-6)


def test_a_module_that_cannot_be_captured_comes_back_with_the_reason(tmp_path):
    model = Branching().eval()
    assert optimize(model, pairs(), metric_drop_ths=0) is model
    assert comparison(model).candidates[0].status == "failed"
    assert "depends on the values of a tensor" in comparison(model).candidates[0].reason
    burnish.save_model(model, tmp_path)
    assert type(burnish.load_model(tmp_path)) is Branching


def test_a_module_that_writes_to_its_input_is_timed_on_fresh_ones(monkeypatch, device):
    class Doubling(nn.Linear):
        def forward(self, x):
            assert torch.compiler.is_exporting() or x.max() <= 1
            return super().forward(x.mul_(2))

    monkeypatch.undo()
    data = [torch.rand(3, 8) for _ in range(2)]
    with torch.inference_mode():
        result = optimize(Doubling(8, 8), data, device, metric_drop_ths=0)
    (candidate, *_) = comparison(result).candidates
    assert (candidate.status, candidate.latency > 0) == ("passed", True)
    assert max(x.max() for x in data) <= 1


def test_ctrl_c_leaves_the_model_as_it_was(device):
    def interrupt(phase, done, total):
        raise KeyboardInterrupt

    model = Classifier()
    before = copy.deepcopy(model)
    with pytest.raises(KeyboardInterrupt):
        optimize(model, pairs(), device, progress=interrupt)
    assert_untouched(model, before)


def test_a_twin_keeps_ties_and_shares_only_what_is_on_its_device():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    here, there = (twin_on(model, torch.device(name)) for name in ("cpu", "meta"))
    assert here[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert here[1].running_mean.data_ptr() != model[1].running_mean.data_ptr()
    assert there[2].weight is there[0].weight
    assert all(tensor.is_meta for tensor in there.state_dict().values())
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert model.training


@pytest.mark.parametrize(
    ("room", "fits", "possible"),
    [(7e6, True, "fp32 fp16"), (5e6, True, "fp32 fp16"), (3e6, False, "fp16"), (1e6, False, "")],
)
def test_the_room_on_the_device_decides_what_can_be_tried(monkeypatch, room, fits, possible):
    monkeypatch.setattr(torch_subject, "free_bytes", lambda device: room)
    chosen = settings.Settings(0.01, metrics.NUMERIC_PRECISION, True, "meta", {})
    subject = torch_subject.TorchSubject("", nn.Linear(1000, 1000), Sample(), None, chosen)
    assert subject.original_fits == subject.original.weight.is_meta == fits
    both = (search.precisions.FP32, search.precisions.FP16)
    assert [each.name for each in both if not subject.obstacle(each)] == possible.split()


def test_the_original_leaves_the_device_if_a_lower_precision_needs_its_room(monkeypatch):
    def capture(module, example):
        traced_on.append(module.weight.device.type)
        raise burnish.UnsupportedError("the meta device has no engines")

    traced_on = []
    monkeypatch.setattr(torch_subject, "free_bytes", lambda device: 5e6)
    chosen = settings.Settings(0.01, metrics.NUMERIC_PRECISION, True, "meta", {})
    subject = torch_subject.TorchSubject("", nn.Linear(1000, 1000), Sample(), capture, chosen)
    for name in ("FP32", "TF32", "BF16", "FP16"):
        with pytest.raises(burnish.UnsupportedError):
            subject.build(getattr(search.precisions, name), QUICK)
    assert traced_on == ["meta", "cpu"]
    assert subject.unoptimized().weight.is_meta


def wide_model():
    return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))).eval()  # 1.07 GB.


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [1.0e9, 1.5e9])
def test_a_lower_precision_is_delivered_when_it_cannot_share_the_device(budget):
    model, data = wide_model(), [torch.randn(2, 4096) for _ in range(3)]
    fast = optimize(model, data, "gpu", metric_drop_ths=0.05, memory_budget=int(budget))
    assert comparison(fast).chosen.technique == "fp16"
    assert_close(fast(data[0]), model(data[0]), 5e-3)


@pytest.mark.gpu
def test_a_model_that_cannot_fit_is_refused_before_it_runs():
    model = wide_model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(
        burnish.OutOfMemoryError, match=r"fp16: it needs 537\.\d+ MB for its weights"
    ):
        optimize(model, [torch.randn(2, 4096)], "gpu", memory_budget=400 << 20)


def test_the_result_does_not_keep_the_original_alive(device):
    model = Classifier().eval().to(device)
    weight = StorageWeakRef(model.head.weight.untyped_storage())
    fast = optimize(model, pairs(), device, metric_drop_ths=0, weights="copy")
    del model
    gc.collect()
    assert weight.expired()
    assert fast(*inputs()).shape == (4, 4)


def test_the_default_metric_is_computed_in_fp32():
    a, b = torch.tensor([6e4, 1e-7, -torch.inf]).half(), torch.tensor([-6e4, 0, -torch.inf]).half()
    expected = (2 + a[1].item() / (a[1].item() + 1e-5)) / 3
    assert metrics.NUMERIC_PRECISION.of_sample(a, b, None) == pytest.approx(expected)


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.models.WordLevel({"[PAD]": 0, "a": 1, "b": 2, "c": 3}, unk_token="[PAD]")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")


def tiny(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return kind(kind.config_class(vocab_size=8, num_hidden_layers=1, **sizes)).eval()


def test_strings_go_through_the_tokenizer(tokenizer, device):
    model = tiny(transformers.BertModel)
    arguments = {"tokenizer": tokenizer, "tokenizer_args": {"padding": "longest"}, "batch_size": 2}
    fast = optimize(model, TEXTS, device, metric_drop_ths=0, **arguments)
    assert comparison(fast).chosen.backend == "Burnish"
    assert (comparison(fast).batch_size, comparison(fast).checked_samples) == (2, 2)
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_close(fast(**encoded).pooler_output, model(**encoded).pooler_output)


def test_a_causal_model_in_fp16_loads_in_a_new_process(tokenizer, device, tmp_path):
    model = tiny(transformers.GPTNeoXForCausalLM).half()
    prompt = tokenizer(TEXTS[3], return_tensors="pt")
    axes = {0: "batch", 1: "num_tokens"}
    dynamic_info = {"inputs": [axes] * len(prompt), "outputs": [axes]}
    fast = optimize(model, [prompt] * 100, device, metric_drop_ths=0.05, dynamic_info=dynamic_info)
    assert comparison(fast).chosen.backend == "Burnish"
    assert any("1 among 100" in note for note in comparison(fast).notes)
    encoded = dict(tokenizer(TEXTS[1], return_tensors="pt"))
    assert_close(fast(**encoded).logits, model(**encoded).logits, 5e-3)
    burnish.save_model(fast, tmp_path)
    torch.save((encoded, fast(**encoded).logits), tmp_path / "expected.pt")
    script = """
import burnish, torch
encoded, logits = torch.load("expected.pt")
assert torch.equal(burnish.load_model(".")(**encoded).logits, logits)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_classifier_needs_no_cache(device):
    model = make("GPT2ForSequenceClassification", device, **TEXT | {"num_hidden_layers": 1})
    fast = optimize(model, [{"input_ids": tokens(1, 5)}], device, metric_drop_ths=0)
    assert comparison(fast).chosen.backend == "Burnish"
    assert_close(fast(**padded(device)).logits, model(**padded(device)).logits)


@pytest.mark.full_size
def test_a_model_that_generates_keeps_its_cache(device):
    model = make("RobertaForCausalLM", device, **WIDE, is_decoder=True)
    data = [{"input_ids": tokens(1, 5)}]
    assert optimize(model, data, device, metric_drop_ths=0) is model
    assert "no key-value cache" in comparison(model).candidates[0].reason
    model.config.use_cache = False
    fast = optimize(model, data, device, metric_drop_ths=0)
    assert comparison(fast).chosen.backend == "Burnish"
    (note,) = fast.report.notes
    assert "positions in a way of its own; generate() needs position_ids" in note
    assert_close(fast(**padded(device)).logits, model(**padded(device)).logits)


@pytest.mark.parametrize("labelled", [False, pytest.param(True, marks=pytest.mark.full_size)])
def test_an_encoder_decoder_takes_tokenizer_outputs(labelled, device):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    model = make("T5ForConditionalGeneration", vocab_size=100, decoder_start_token_id=0, **sizes)
    data = [({"input_ids": tokens(1, n)}, tokens(1, n - 2) if labelled else None) for n in (4, 6)]
    fast = optimize(model.to(device), data, device, metric_drop_ths=0)
    assert comparison(fast).chosen.backend == "Burnish"
    assert_same_tokens(fast, model, padded(device, left=False), 10)


def test_a_hugging_face_original_is_saved_whole(tokenizer, tmp_path):
    model = tiny(transformers.BertModel)
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert optimize(model, [encoded], memory_budget=1, weights="copy") is model
    assert "for its weights" in comparison(model).candidates[0].reason
    burnish.save_model(model, tmp_path)
    assert_close(burnish.load_model(tmp_path)(**encoded)[0], model(**encoded)[0], 0)


@pytest.mark.full_size
def test_a_pipeline_is_searched_by_component(device, tmp_path):
    pipe = diffusion.make_pipeline(device, torch.float32, tiny=True)
    expected = diffusion.generate(pipe, steps=3)
    fast = optimize(pipe, diffusion.PROMPTS, device, metric_drop_ths=0)
    networks = burnish.optimization_report(fast).networks
    assert {each.name: each.chosen.backend for each in networks} == dict.fromkeys(
        ("text_encoder", "unet", "vae.decoder"), "Burnish"
    )
    burnish.save_model(fast, tmp_path)
    with pytest.raises(burnish.InputError, match="pipe="):
        burnish.load_model(tmp_path)
    for result in (fast, burnish.load_model(tmp_path, pipe=pipe), pipe):
        assert diffusion.image_error(diffusion.generate(result, steps=3), expected) < 5e-3
