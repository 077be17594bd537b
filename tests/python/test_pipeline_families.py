"""Small pipelines of other families, each of which calls its components in its own way."""

import diffusers
import pytest
import torch
from transformers import CLIPTextModel, CLIPTextModelWithProjection

import burnish
import diffusion
from diffusion import PROMPTS, image_error

pytestmark = pytest.mark.full_size

WHOLE = {"optimization_level": 0, "progress": False, "require_full_compilation": True}


@pytest.fixture(scope="module", autouse=True)
def _exact_eager():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.manual_seed(0)
        yield


def error(fast, pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    fast.set_progress_bar_config(disable=True)
    actual, expected = (diffusion.generate(each, steps=2, **options) for each in (fast, pipe))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return image_error(actual, expected)


def test_sdxl_in_fp16(device):
    tokenizer = diffusion.byte_tokenizer()
    config = diffusion.tiny_text_config(tokenizer)
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=diffusion.autoencoder((8, 8), norm_num_groups=2, force_upcast=True),
        text_encoder=CLIPTextModel(config),
        text_encoder_2=CLIPTextModelWithProjection(config),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=diffusion.tiny_unet(
            cross_attention_dim=32,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 16,
        ),
        scheduler=diffusers.EulerDiscreteScheduler.from_config(diffusion.scheduler().config),
    ).to(device, torch.float16)
    fast = burnish.compile(pipe, PROMPTS[:1], precision="fp16", **WHOLE)
    assert pipe.vae.dtype == fast.vae.dtype == torch.float16
    assert fast.report.engines == 4
    assert any('"vae.decoder" is built in tf32' in note for note in fast.report.notes)
    assert error(fast, pipe) < 2e-2
    assert error(fast, pipe, clip_skip=1) < 2e-2
    assert error(fast, pipe, prompt=PROMPTS[:3], height=24, width=16, guidance_scale=0.0) < 2e-2
    fast.refit(pipe)
    assert error(fast, pipe) < 2e-2


def test_a_controlnets_residuals(device):
    plain = diffusion.make_pipeline(device, torch.float32, tiny=True)
    controlnet = diffusers.ControlNetModel.from_unet(
        plain.unet, conditioning_embedding_out_channels=(4,)
    ).to(device)
    for weight in controlnet.parameters():
        weight.normal_(std=0.2)
    pipe = diffusers.StableDiffusionControlNetPipeline.from_pipe(plain, controlnet=controlnet)
    image = torch.rand(1, 3, 8, 8, device=device)
    fast = burnish.compile(pipe, PROMPTS[:1], kwarg_inputs={"image": image}, **WHOLE)
    assert any('"controlnet" stays in PyTorch' in note for note in fast.report.notes)
    assert error(fast, pipe, image=image) < 1e-4
    assert error(fast, pipe, image=torch.rand(1, 3, 24, 16, device=device), guess_mode=True) < 1e-4
    with pytest.raises(burnish.InputError, match="lacks down_block_additional_residuals"):
        diffusion.generate(diffusers.StableDiffusionPipeline.from_pipe(fast), steps=2)


def test_a_flux_transformer(device):
    tokenizer = diffusion.byte_tokenizer()
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusion.autoencoder((8,), norm_num_groups=2, shift_factor=0.1),
        text_encoder=None,
        text_encoder_2=None,
        tokenizer=tokenizer,
        tokenizer_2=None,
        transformer=transformer,
    ).to(device)

    def call(batch, side):
        return {
            "prompt": None,
            "prompt_embeds": torch.randn(batch, 5, 16, device=device),
            "pooled_prompt_embeds": torch.randn(batch, 16, device=device),
            "height": side,
            "width": 8,
        }

    fast = burnish.compile(pipe, [call(1, 8)], **WHOLE)
    assert fast.transformer.engines
    assert error(fast, pipe, **call(1, 8)) < 1e-3
    assert error(fast, pipe, **call(2, 12)) < 1e-3
