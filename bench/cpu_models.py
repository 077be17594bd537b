"""The models of the CPU benchmark, at batch 1 and with seeded random weights, as ONNX files."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import burnish
import workloads

Inputs = dict[str, np.ndarray]


class DecodeStep(nn.Module):
    """One token after a cache. It gives the logits and the longer cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=ids, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def gpt2_step(cached: int = 128) -> workloads.Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    past = [torch.randn(1, 12, cached, 64) for _ in range(24)]
    return DecodeStep(GPT2LMHeadModel(GPT2Config())), (torch.tensor([[4242]]), *past)


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], workloads.Workload]] = {
    "resnet50": lambda: workloads.image_model("resnet50", 1),
    "resnet18": lambda: workloads.image_model("resnet18", 1),
    "mobilenet-v2": lambda: workloads.image_model("mobilenetv2_100", 1),
    "efficientnet-b0": lambda: workloads.image_model("efficientnet_b0", 1),
    "vit-b16": lambda: workloads.image_model("vit_base_patch16_224", 1),
    "bert-base-t128": lambda: workloads.bert(1),
    "minilm-t32": lambda: workloads.bert(1, 32, **MINILM),
    "gpt2-step": gpt2_step,
}
# These are not in the mean. They show what other networks gain.
OTHERS: dict[str, Callable[[], workloads.Workload]] = {
    "resnext50": lambda: workloads.image_model("resnext50_32x4d", 1),
    "convnext-t": lambda: workloads.image_model("convnext_tiny", 1, ls_init_value=0.3),
    "densenet121": lambda: workloads.image_model("densenet121", 1),
}


def export(name: str, folder: Path) -> tuple[Path, Inputs]:
    """A model that is in the folder already is used as it is."""
    path = folder / f"{name}.onnx"
    if not path.with_suffix(".npz").exists():
        with workloads.making_weights("cpu", torch.float32):
            model, inputs = (MODELS | OTHERS)[name]()
        workloads.settle_batch_norms(model, inputs[0])
        names = [f"input{index}" for index in range(len(inputs))]
        with contextlib.redirect_stdout(sys.stderr), torch.no_grad():
            torch.onnx.export(model.eval(), inputs, path, input_names=names, verbose=False)
        np.savez(path.with_suffix(".npz"), **dict(zip(names, inputs, strict=True)))
    return path, dict(np.load(path.with_suffix(".npz")))


def samples_like(inputs: Inputs, count: int = 8) -> Iterator[Inputs]:
    random = np.random.default_rng(1)
    for _ in range(count):
        yield {name: random.standard_normal(x.shape, np.float32) for name, x in inputs.items()}


def quantized_by_peer(path: Path, inputs: Inputs, weights: str) -> Path:
    """Activations are uint8, and weights are scaled by channel.

    ONNX Runtime advises int8 weights for x86. Without VNNI their products saturate, and those of
    uint8 weights do not.
    """
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = samples_like(inputs)

        def get_next(self) -> Inputs | None:
            return next(self.samples, None)

    target = path.with_suffix(f".{weights}.onnx")
    if not target.exists():
        quantization.quantize_static(
            onnx.load(path),
            target,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType["QInt8" if weights == "int8" else "QUInt8"],
        )
    return target


def quantized_engine(path: Path, inputs: Inputs, threads: int) -> burnish.Engine:
    options = {"quantize": "int8", "calibration": samples_like(inputs)}
    return burnish.build(path, device="cpu", threads=threads, progress=False, **options)
