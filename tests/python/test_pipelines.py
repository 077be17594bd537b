"""Diffusers pipelines, against the same pipelines in eager PyTorch."""

import copy
import gc
import logging

import diffusers
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import burnish
import diffusion
from diffusion import PROMPTS, image_error, relative_error

QUICK = {"optimization_level": 0, "progress": False}
WHOLE = {**QUICK, "require_full_compilation": True}


@pytest.fixture(scope="module", autouse=True)
def _exact_eager():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def tiny(device):
    return diffusion.make_pipeline(device, torch.float32, tiny=True)


def generate(pipe, **options):
    return diffusion.generate(pipe, steps=3, **options)


def assert_same_images(fast, pipe, tolerance=1e-4, **options):
    actual, expected = generate(fast, **options), generate(pipe, **options)
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert image_error(actual, expected) < tolerance


def weights_of(pipe):
    models = {name: m for name, m in pipe.components.items() if isinstance(m, torch.nn.Module)}
    return copy.deepcopy({name: model.state_dict() for name, model in models.items()})


@pytest.fixture(scope="module")
def pipe(device):
    return tiny(device)


@pytest.fixture(scope="module")
def compiled(device):
    """From a pipeline that is then dropped, with watches on the weights that engines took."""
    source = tiny(device)
    taken = [source.unet, source.text_encoder, source.vae.decoder]
    watches = [
        StorageWeakRef(weight.untyped_storage())
        for model in taken
        for weight in model.parameters()
        if weight.ndim > 1
    ]
    components, config, weights = source.components, dict(source.config), weights_of(source)
    random_state = torch.get_rng_state()
    fast = burnish.compile(source, PROMPTS[:2], **WHOLE)
    assert source.components == components
    assert dict(source.config) == config
    assert source.vae.decoder is taken[2]
    assert source.unet.num_upsamplers == 1
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(weights_of(source), weights, rtol=0, atol=0)
    return fast, watches


@pytest.fixture(scope="module")
def fast(compiled):
    return compiled[0]


def test_the_result_is_a_pipeline_with_three_engines(fast, pipe):
    assert type(fast) is type(pipe)
    assert fast.components.keys() == pipe.components.keys()
    assert (fast.device, fast.dtype) == (pipe.device, pipe.dtype)
    assert fast.unet.config == pipe.unet.config
    assert fast.unet.conv_in.in_channels == 4
    assert [len(m.engines) for m in (fast.text_encoder, fast.unet, fast.vae.decoder)] == [1, 1, 1]
    assert not fast.report.left


def test_the_examples_shape_has_a_static_profile_first(fast):
    static, general = (
        [each for each in profile.values() if len(each.opt) == 4]
        for profile in fast.unet.engines[0].profiles
    )
    assert static[0].min == static[0].max == (2, 4, 8, 8)
    assert general[0].max[0] > 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt": "a prompt that it never saw", "negative_prompt": "blur"},
        {"height": 16, "width": 24},
        {"prompt": PROMPTS[:3], "num_images_per_prompt": 2},
        {"guidance_scale": 1.0},
        {"cross_attention_kwargs": {}},
    ],
    ids=lambda options: "-".join(options),
)
def test_images_match(fast, pipe, options):
    assert_same_images(fast, pipe, **options)


@pytest.mark.parametrize("shape", [(1, 4, 7, 5), (3, 4, 2, 9), (1, 4, 1, 3), (64, 4, 3, 3)])
def test_the_unet_takes_any_latents_and_longer_prompts(fast, pipe, device, shape):
    inputs = torch.randn(shape, device=device), 10, torch.randn(shape[0], 154, 16, device=device)
    assert relative_error(fast.unet(*inputs).sample, pipe.unet(*inputs).sample) < 1e-4


@pytest.mark.parametrize("name", ["EulerDiscrete", "DPMSolverMultistep", "DDIM"])
def test_another_scheduler(fast, pipe, name):
    fast, pipe = copy.copy(fast), copy.copy(pipe)
    for each in (fast, pipe):
        each.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(each.scheduler.config)
    assert_same_images(fast, pipe)


def test_every_form_of_timestep(fast, pipe, device):
    latents, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 77, 16, device=device)
    on_device = [torch.tensor(each, device=device) for each in (981, 946.42, [3], [999.0, 0.25])]
    for timestep in (981, 946.42, torch.tensor(981), torch.tensor(946.42).double(), *on_device):
        (actual,) = fast.unet(latents, timestep, encoder_hidden_states=text, return_dict=False)
        assert relative_error(actual, pipe.unet(latents, timestep, text).sample) < 1e-4


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu(fast, device):
    if device != "cuda":
        pytest.skip("only a GPU can be waited for")
    latents, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 77, 16, device=device)
    timesteps = (981, torch.tensor(981.0), torch.tensor(981, device=device))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [fast.unet(latents, timestep, text).sample for timestep in timesteps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(each, outputs[0]) for each in outputs)


@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}, {"return_dict": False}])
def test_the_text_encoder_gives_its_usual_output(fast, pipe, device, options):
    ids = pipe.tokenizer(PROMPTS[:2], padding=True, return_tensors="pt").input_ids.to(device)
    actual, expected = fast.text_encoder(ids, **options), pipe.text_encoder(ids, **options)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    # A pipeline with clip_skip calls the last norm itself.
    torch.testing.assert_close(
        *(p.text_encoder.final_layer_norm(expected[0]) for p in (fast, pipe))
    )


def test_image_to_image_from_the_pipeline(fast, pipe, device):
    fast, pipe = (diffusers.StableDiffusionImg2ImgPipeline.from_pipe(p) for p in (fast, pipe))
    assert fast.unet.engines
    assert_same_images(fast, pipe, image=torch.rand(1, 3, 16, 8, device=device), strength=0.7)


def test_a_tiled_and_sliced_vae(fast, pipe, device):
    latents = torch.randn(2, 4, 19, 11, device=device)
    vaes = [copy.copy(each.vae) for each in (fast, pipe)]
    for vae in vaes:
        vae.enable_tiling()
        vae.enable_slicing()
    assert relative_error(*(vae.decode(latents).sample for vae in vaes)) < 1e-4


def test_moving_and_casting(fast, pipe, device, caplog):
    assert fast.to(device) is fast
    with pytest.raises(burnish.InputError, match="cannot move to meta"):
        fast.to("meta")
    with caplog.at_level(logging.WARNING, "burnish"):
        fast.to(torch.float64)
    try:
        assert "still computes as it was built" in caplog.text
        assert generate(fast).dtype == torch.float64
    finally:
        fast.to(torch.float32)
    assert_same_images(fast, pipe)


def test_what_cannot_be_served_says_why(fast, pipe, device, tmp_path):
    inputs = torch.randn(2, 4, 8, 8, device=device), 5, torch.randn(2, 77, 16, device=device)
    residuals = {"down_block_additional_residuals": [inputs[0]] * 4}
    with pytest.raises(burnish.InputError, match="adds down_block_additional_residuals; compile"):
        fast.unet(*inputs, **residuals)
    with pytest.raises(burnish.InputError, match=r"cross_attention_kwargs.scale.*fuse_lora"):
        fast.unet(*inputs, cross_attention_kwargs={"scale": 0.5})
    unscaled = fast.unet(*inputs, cross_attention_kwargs={"scale": 1.0}).sample
    assert torch.equal(unscaled, fast.unet(*inputs).sample)
    with pytest.raises(burnish.InputError, match=r"fuse_lora.*original pipeline"):
        fast.fuse_lora()
    with pytest.raises(burnish.InputError, match="save_model"):
        fast.save_pretrained(tmp_path)
    with pytest.raises(AttributeError, match=r"enable_freeu.*would not reach its engine"):
        fast.unet.enable_freeu(0.9, 0.2, 1.2, 1.4)
    with pytest.raises(burnish.InputError, match="cannot be called alone"):
        fast.unet.conv_in(inputs[0])
    with pytest.raises(burnish.InputError, match="then refit"):
        fast.unet.load_state_dict({}, strict=False)
    with pytest.raises(burnish.InputError, match="compiled already"):
        burnish.compile(fast, PROMPTS)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "at least one example prompt"),
        ([torch.zeros(1)], "example is a Tensor"),
        ([{"prompt": "a", "cross_attention_kwargs": {"scale": 0.5}}], "LoRA scale of 0.5"),
    ],
)
def test_bad_examples(examples, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.compile(tiny("cpu"), examples, **QUICK)


def test_copied_weights_are_not_held(compiled, device):
    gc.collect()
    assert all(watch.expired() for watch in compiled[1])


def test_refit(fast, pipe, device):
    tuned = tiny(device)
    for model in (tuned.unet, tuned.text_encoder, tuned.vae):
        for weight in model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    assert image_error(generate(tuned), generate(pipe)) > 0.05
    fast.refit(tuned)
    assert_same_images(fast, tuned)

    tuned.unet = diffusion.tiny_unet(layers_per_block=2)
    with pytest.raises(burnish.InputError, match='"unet" has other parameters'):
        fast.refit(tuned)
    fast.refit(pipe)
    assert_same_images(fast, pipe)


def test_saving_and_loading(fast, device, tmp_path):
    burnish.save_model(fast, tmp_path / "stored")
    with pytest.raises(burnish.InputError, match="pipe=pipe"):
        burnish.load_model(tmp_path / "stored", device=device)
    on_host = tiny(device).to("cpu")
    loaded = burnish.load_model(tmp_path / "stored", pipe=on_host, device=device)
    assert on_host.device.type == "cpu"
    assert_same_images(loaded, fast, 1e-6, height=16, width=8)


def test_fp16_keeps_a_timesteps_digits(device):
    pipe = tiny(device)
    embeddings = torch.randn(1, 77, 16, device=device)
    example = {"prompt_embeds": embeddings, "guidance_scale": 1.0, "output_type": "latent"}
    fast = burnish.compile(pipe, [example], precision="fp16", **QUICK)
    assert '"text_encoder" stays in PyTorch: the examples never call it' in fast.report.notes
    with pytest.raises(burnish.UnsupportedError, match="never call it"):
        burnish.compile(pipe, [example], **WHOLE)

    latents = torch.randn(1, 4, 8, 8, device=device)
    exact, rounded = (pipe.unet(latents, t, embeddings).sample for t in (946.24, 946.0))
    actual = fast.unet(latents, 946.24, embeddings).sample
    assert relative_error(actual, exact) < min(5e-3, relative_error(rounded, exact) / 2)
