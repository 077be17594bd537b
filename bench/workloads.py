"""The scoreboard's workloads: real architectures, seeded random weights, no downloads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class FirstOutput(nn.Module):
    """Calls a Hugging Face model with named inputs and returns its first output."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.names, inputs, strict=True))
        return self.model(**named, **self.fixed, return_dict=False)[0]


def image_model(name: str, batch: int, **options: object) -> Workload:
    import timm

    return timm.create_model(name, **options), (torch.randn(batch, 3, 224, 224),)


def r2plus1d() -> Workload:
    import torchvision

    return torchvision.models.video.r2plus1d_18(), (torch.randn(4, 3, 35, 224, 224),)


def bert(batch: int, tokens: int = 128, **sizes: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**sizes), add_pooling_layer=False)
    ids = torch.randint(0, model.config.vocab_size, (batch, tokens))
    lengths = torch.randint(tokens // 2, tokens, (batch, 1))
    mask = (torch.arange(tokens) < lengths).long()
    return FirstOutput(model, ("input_ids", "attention_mask")), (ids, mask)


def sd14_unet() -> Workload:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    inputs = (torch.randn(2, 4, 64, 64), torch.full((2,), 500.0), torch.randn(2, 77, 768))
    return FirstOutput(model, ("sample", "timestep", "encoder_hidden_states")), inputs


def pythia(layers: int = 36, tiny: bool = False) -> Any:
    """Pythia-12B, or a narrow model of its kind to try a script on. It never ends a text."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    width, heads, vocabulary = (64, 4, 512) if tiny else (5120, 40, 50688)
    config = GPTNeoXConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        eos_token_id=None,
    )
    return GPTNeoXForCausalLM(config).eval()


def pythia_12b(tokens: int = 20) -> Workload:
    ids = torch.randint(0, 50688, (1, tokens))
    return FirstOutput(pythia(), ("input_ids",), use_cache=False), (ids,)


def llama(tokens: int) -> Workload:
    """Eight layers of a 1B model's width, with grouped keys."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    ids = torch.randint(0, config.vocab_size, (1, tokens))
    return FirstOutput(LlamaForCausalLM(config), ("input_ids",), use_cache=False), (ids,)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50-b1": lambda: image_model("resnet50", 1),
    "resnet50-b128": lambda: image_model("resnet50", 128),
    "efficientnet-b0-b1": lambda: image_model("efficientnet_b0", 1),
    "vit-b16-b1": lambda: image_model("vit_base_patch16_224", 1),
    "vit-b16-b64": lambda: image_model("vit_base_patch16_224", 64),
    "bert-base-b1": lambda: bert(1),
    "bert-base-b64": lambda: bert(64),
    "r2plus1d-b4": r2plus1d,
    "sd14-unet-b2": sd14_unet,
    "pythia-12b-t20": pythia_12b,
    # Not on the scoreboard. They show what other networks gain.
    "convnext-t-b64": lambda: image_model("convnext_tiny", 64, ls_init_value=0.3),
    "mobilenet-v2-b64": lambda: image_model("mobilenetv2_100", 64),
    "llama-small-t512": lambda: llama(512),
    "resnet50-b512": lambda: image_model("resnet50", 512),
}
# The scoreboard's rows, with the speed-up over the peer that each aims for.
TARGETS = {
    "resnet50-b1": 1.4,
    "resnet50-b128": 1.7,
    "efficientnet-b0-b1": 1.6,
    "vit-b16-b1": 1.5,
    "vit-b16-b64": 1.3,
    "bert-base-b1": 1.4,
    "bert-base-b64": 1.2,
    "r2plus1d-b4": 1.6,
    "sd14-unet-b2": 1.3,
    "pythia-12b-t20": 1.1,
}
# The rows that are quantized, with the speed-up over the FP16 peer that is wanted then.
QUANTIZED = {"resnet50-b128": 2.4, "r2plus1d-b4": 2.0, "vit-b16-b64": 1.7, "bert-base-b64": 1.5}
# What each family of workloads imports, if it is not timm.
LIBRARIES = {
    "bert": "transformers.models.bert.modeling_bert",
    "llama": "transformers.models.llama.modeling_llama",
    "pythia": "transformers.models.gpt_neox.modeling_gpt_neox",
    "r2plus1d": "torchvision",
    "sd14": "diffusers.models.unets.unet_2d_condition",
}
# These do not fit on the card in FP32, or twice.
FILL_THE_CARD = {"pythia-12b-t20"}


def library_of(name: str) -> str:
    return LIBRARIES.get(name.partition("-")[0], "timm")


def quantization_of(name: str) -> str:
    transforms = name.partition("-")[0] in ("bert", "llama", "pythia", "vit")
    return "fp8" if transforms else "int8"


@torch.no_grad()
def settle_batch_norms(model: nn.Module, example: Tensor) -> None:
    """Gives batch norms real statistics, so that a wrong early layer shows in the output.

    Freshly initialized, these networks all but ignore their input. With these scales another
    input moves the output by 2% or more, while FP16 rounding moves it by about 0.1%.
    """
    norms = [m for m in model.modules() if isinstance(m, (nn.BatchNorm2d, nn.BatchNorm3d))]
    if not norms:
        return
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.3, 0.6)
        nn.init.normal_(norm.bias, mean=0.3, std=0.1)
        norm.momentum = 1.0
    model.train()(example if len(example) > 1 else example.repeat(16, 1, 1, 1).normal_())


@contextmanager
def making_weights(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Creates seeded weights on `device` in `dtype`, so a 12B model never exists in FP32."""
    torch.manual_seed(0)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(previous)


def narrow(model: nn.Module) -> None:
    """Leaves a model as loading it in FP16 would: buffers that it computes keep their type.

    `half()` also rounds rotary frequencies, which moves a 512-token model's logits by 1e-2.
    """
    stored = model.state_dict().keys()
    buffers = model.named_buffers(remove_duplicate=False)
    computed = {path: buffer for path, buffer in buffers if path not in stored}
    model.half()
    for path, buffer in computed.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, buffer)


def load(name: str, device: str = "cuda", dtype: torch.dtype = torch.float16) -> Workload:
    with making_weights(device, dtype):
        model, inputs = WORKLOADS[name]()
    settle_batch_norms(model, inputs[0])
    return model.eval().requires_grad_(False), inputs
