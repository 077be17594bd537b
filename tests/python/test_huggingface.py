"""Encoders, vision models and encoder-decoders against transformers."""

import copy
import weakref

import pytest
import torch
import transformers

import burnish
from tiny_transformers import (
    TEXT,
    VOCABULARY,
    WIDE,
    assert_close,
    assert_same_tokens,
    compiled,
    make,
    padded,
    tokenizer,
    tokens,
)

ONE_LAYER = WIDE | {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def bert(device):
    model = make("BertForSequenceClassification", device, **ONE_LAYER, max_position_embeddings=80)
    return model, compiled(model)


def test_a_classifier_takes_whatever_a_tokenizer_gives(bert, device):
    model, fast = bert
    assert (len(fast.engines), fast.report.left) == (1, ())
    batch = padded(device, left=False)
    typed = {**batch, "token_type_ids": batch.input_ids % 2}
    rows = [{"input_ids": tokens(*shape, device)} for shape in [(1, 1), (1, 7), (9, 80)]]
    for inputs in (batch, typed, *rows):
        got, wanted = fast(**inputs), model(**inputs)
        assert (type(got), list(got)) == (type(wanted), list(wanted))
        assert_close(got.logits, wanted.logits)
    assert_close(fast(batch).logits, model(**batch).logits)
    assert_close(fast(*typed.values(), return_dict=False), model(**typed, return_dict=False))


def test_a_classifier_refuses_what_it_was_not_built_for(bert, device):
    _, fast = bert
    ids = tokens(1, 4, device)
    for arguments, message in [
        ({"input_ids": ids, "labels": ids[:, 0]}, 'not compiled for the argument "labels"'),
        ({"input_ids": ids, "output_hidden_states": True}, "output_hidden_states=True"),
        ({"attention_mask": ids}, '"input_ids" is missing'),
        ({"input_ids": tokens(1, 81, device)}, "1x81"),
    ]:
        assert not fast.accepts(**arguments)
        with pytest.raises(burnish.InputError, match=message):
            fast(**arguments)
    with pytest.raises(burnish.InputError, match="cannot be moved or converted"):
        fast.half()


def test_a_saved_classifier_in_a_pipeline(bert, tmp_path):
    model, fast = bert
    burnish.save_model(fast, tmp_path / "saved")
    got, wanted = (
        transformers.pipeline(
            "text-classification", each, tokenizer=tokenizer(), device=each.device
        )(["w5 w6 w7", "w9"], batch_size=2)
        for each in (burnish.load_model(tmp_path / "saved"), model)
    )
    assert got == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in wanted]


def test_declared_shapes_are_kept_to(device):
    model = make("BertModel", device, **ONE_LAYER).train()
    ids, rows = tokens(2, 6, device), {0: torch.export.Dim("rows", max=3)}
    fast = compiled(model, (ids, torch.ones_like(ids)), dynamic_shapes=(rows, rows))
    assert model.training
    assert_close(
        fast(tokens(3, 6, device)).pooler_output, model.eval()(tokens(3, 6, device)).pooler_output
    )
    assert not fast.accepts(tokens(4, 6, device))
    assert not fast.accepts(tokens(2, 7, device))


def test_a_model_that_fixes_its_batch_keeps_its_limit(device):
    sizes = TEXT | {"num_hidden_layers": 1, "n_positions": 12, "pad_token_id": None}
    model = make("GPT2ForSequenceClassification", device, **sizes)  # It refuses to pad.
    fast, longest = compiled(model), tokens(1, 12, device)
    assert fast.engines
    assert_close(fast(longest).logits, model(longest).logits)
    assert not fast.accepts(tokens(1, 13, device))


def test_a_vision_model_takes_any_batch(device):
    model = make("ViTModel", device, **ONE_LAYER, image_size=16, patch_size=8)
    images = torch.randn(3, 3, 16, 16, device=device)
    copied = copy.deepcopy(model)
    weight = weakref.ref(copied.pooler.dense.weight.untyped_storage())
    example = {"pixel_values": images[:1], "output_hidden_states": True}
    fast = compiled(copied, example, weights="copy")
    del copied
    assert weight() is None
    for batch in (images[:1], images):
        assert_close(dict(fast(batch)), dict(model(batch)))
    got, wanted = (each(images, output_hidden_states=True).hidden_states for each in (fast, model))
    assert_close(got, wanted)


@pytest.mark.full_size
def test_a_decoder_without_a_head_has_a_cache_too(device):
    model = make("GPT2Model", device, **TEXT)
    fast, ids = compiled(model), tokens(2, 6, device)
    got = fast(ids[:, 4:], past_key_values=fast(ids[:, :4]).past_key_values)
    assert_close(got.last_hidden_state, model(ids).last_hidden_state[:, 4:])


@pytest.mark.full_size
def test_images_and_texts_have_batches_of_their_own(device):
    vision = ONE_LAYER | {"image_size": 16, "patch_size": 8}
    text = ONE_LAYER | {"eos_token_id": 2}
    model = make("CLIPModel", device, text_config=text, vision_config=vision, projection_dim=8)
    images = torch.randn(2, 3, 16, 16, device=device)
    fast = compiled(model, {"input_ids": tokens(1, 5, device), "pixel_values": images[:1]})
    got, wanted = (
        each(**padded(device, left=False), pixel_values=images) for each in (fast, model)
    )
    assert_close(got.logits_per_image, wanted.logits_per_image)


def test_t5(device, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    model = make(
        "T5ForConditionalGeneration",
        device,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
        eos_token_id=None,
        **sizes,
    )
    only_in_one_part = {"encoder.block.0": "fp32"}
    fast = compiled(model, require_full_compilation=True, layer_precisions=only_in_one_part)
    batch = padded(device, left=False)
    got, wanted = (each(**batch, labels=tokens(3, 4, device)) for each in (fast, model))
    assert (type(got), list(got)) == (type(wanted), list(wanted))
    for field in ("loss", "logits", "encoder_last_hidden_state"):
        assert_close(got[field], wanted[field])
    got, wanted = (
        each(**batch, decoder_input_ids=tokens(3, 1, device), past_key_values=past.past_key_values)
        for each, past in ((fast, got), (model, wanted))
    )
    assert_close(got.logits, wanted.logits)
    assert len(assert_same_tokens(fast, model, batch, 20, repetition_penalty=2.0).unique()) > 10
    for weight in model.parameters():
        weight.data = weight.flip(0)
    fast.refit(model)
    burnish.save_model(fast, tmp_path / "saved")
    assert_same_tokens(burnish.load_model(tmp_path / "saved"), model, batch, 10, num_beams=3)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["BartModel", "MBartForConditionalGeneration"])
def test_a_denoiser_decodes_its_own_input(name, device):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = make(name, device, vocab_size=VOCABULARY, d_model=32, **sizes)
    batch = padded(device, left=False)
    assert_close(compiled(model)(**batch)[0], model(**batch)[0])


@pytest.mark.full_size
def test_whisper(device):
    halves = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    model = make(
        "WhisperForConditionalGeneration",
        device,
        vocab_size=VOCABULARY,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{
            f"{half}_{name}": size
            for half in ("encoder", "decoder")
            for name, size in halves.items()
        },
    )
    audio = torch.randn(3, 8, 20, device=device)
    fast = compiled(model, {"input_features": audio[:1]}, require_full_compilation=True)
    got, wanted = (each(audio, decoder_input_ids=tokens(3, 4, device)) for each in (fast, model))
    assert_close(got.logits, wanted.logits)
    mask = torch.ones(3, 20, dtype=torch.long, device=device)
    assert_same_tokens(fast, model, {"input_features": audio, "attention_mask": mask}, 20)
