"""Published architectures, shrunken, convert whole and agree with eager PyTorch."""

import pytest
import torch

from exported import Converted, export
from workloads import FirstOutput, settle_batch_norms

AUTO = torch.export.Dim.AUTO
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def images(*shape):
    return lambda n: (torch.randn(n, *shape),)


def tokens(n):
    ids = torch.randint(3, 50, (n, 3 + n))
    return ids, (torch.arange(3 + n) < 3 + torch.arange(n)[:, None]).long()


def timm_model(name, size=32, **options):
    import timm

    return timm.create_model(name, num_classes=8, **options), images(3, size, size), [{0: AUTO}]


def resnet():
    return timm_model("resnet50", layers=(1, 1, 1, 1), channels=(8, 8, 8, 8))


def efficientnet():
    return timm_model("efficientnet_b0")


def vit():
    return timm_model("vit_base_patch16_224", img_size=32, embed_dim=32, depth=1, num_heads=4)


def swin():
    options = {"img_size": 32, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2)}
    return timm_model("swin_tiny_patch4_window7_224", window_size=4, **options)


def r2plus1d():
    from torchvision.models.video import resnet as video

    convolutions = [video.Conv2Plus1D] * 4
    model = video.VideoResNet(video.BasicBlock, convolutions, [1] * 4, video.R2Plus1dStem)
    return model, images(3, 4, 16, 16), [{0: AUTO}]


def text_model(model_class, config_class, fixed=(), **config):
    import transformers

    model = getattr(transformers, model_class)(getattr(transformers, config_class)(**config))
    named = FirstOutput(model, ("input_ids", "attention_mask"), **dict(fixed))
    return named, tokens, [{0: AUTO, 1: AUTO}] * 2


def bert():
    return text_model("BertModel", "BertConfig", intermediate_size=64, **SMALL)


def clip_text():
    return text_model("CLIPTextModel", "CLIPTextConfig", intermediate_size=64, **SMALL)


def gpt2():
    return text_model("GPT2LMHeadModel", "GPT2Config", {"use_cache": False}, **SMALL)


def gpt_neox():
    fixed = {"use_cache": False}
    return text_model("GPTNeoXForCausalLM", "GPTNeoXConfig", fixed, intermediate_size=64, **SMALL)


def llama():
    config = {**SMALL, "intermediate_size": 64, "num_key_value_heads": 2}
    return text_model("LlamaForCausalLM", "LlamaConfig", {"use_cache": False}, **config)


def t5():
    from transformers import T5Config, T5Model

    model = T5Model(T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2))
    names = ("input_ids", "attention_mask", "decoder_input_ids")
    return (
        FirstOutput(model, names, use_cache=False),
        lambda n: (*tokens(n), torch.randint(3, 50, (n, 8 + n))),
        [{0: AUTO, 1: AUTO}] * 3,
    )


def whisper():
    from transformers import WhisperConfig, WhisperModel

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    both = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    config = WhisperConfig(num_mel_bins=8, d_model=16, max_source_positions=6, **both)
    return (
        FirstOutput(WhisperModel(config), ("input_features", "decoder_input_ids"), use_cache=False),
        lambda n: (torch.randn(n, 8, 12), tokens(n)[0]),
        [{0: AUTO}, {0: AUTO, 1: AUTO}],
    )


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return (
        FirstOutput(model, ("sample", "timestep", "encoder_hidden_states")),
        lambda n: (torch.randn(n, 4, 4 * n, 12), torch.full((n,), 50.0), torch.randn(n, 5, 8)),
        [{0: AUTO, 2: AUTO, 3: AUTO}, {0: AUTO}, {0: AUTO}],
    )


def vae_decoder():
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 2
    model = Decoder(4, 3, blocks, (8, 16), layers_per_block=1, norm_num_groups=4)
    return model, lambda n: (torch.randn(n, 4, 3 + n, 6),), [{0: AUTO, 2: AUTO, 3: AUTO}]


SLOW = [efficientnet, swin, r2plus1d, clip_text, gpt2, gpt_neox, t5, whisper, unet, vae_decoder]


@pytest.mark.parametrize(
    "make",
    [resnet, vit, bert, llama, *(pytest.param(m, marks=pytest.mark.full_size) for m in SLOW)],
)
def test_architecture(make, device, tmp_path):
    torch.manual_seed(0)
    model, inputs, dynamic = make()
    # EfficientNet's last images have one pixel, and a few samples give variances near 0.
    settle_batch_norms(model, inputs(64 if make is efficientnet else 4)[0])
    converted = Converted(export(model.eval(), inputs(2), dynamic), device)
    for count in (2, 3):
        converted.check(model, *inputs(count), tolerance=2e-4)
    assert not converted.reads_sizes(tmp_path)
