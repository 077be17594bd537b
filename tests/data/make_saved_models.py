"""Writes the saved models that stand for users' own, with PyTorch's results for each.

Every later release must load them as they are. For a new format version, add others in a new
folder: make_saved_models.py FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import burnish


class Mixed(nn.Module):
    """Has a tied weight, an input that it updates, and an operator that stays in PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(72, 64)

    def forward(self, x: torch.Tensor, total: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = torch.special.i0(self.layer(x))
        total.add_(hidden.sum(0))
        return {"y": hidden @ self.layer.weight}


@torch.no_grad()
def main(folder: Path) -> None:
    torch.manual_seed(0)
    options = {"device": "cpu", "progress": False}
    mixed, x, total = Mixed().eval(), torch.randn(3, 72), torch.zeros(64)
    batch = burnish.Input(min_shape=(1, 72), opt_shape=(4, 72), max_shape=(8, 72))
    fast = burnish.compile(mixed, (batch, total), **options)
    assert fast.report.left
    burnish.save_model(fast, folder / "module")
    np.savez(folder / "module.npz", x=x, y=mixed(x, total)["y"], total=total)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 40, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.5, eos_token_id=None)
    llama, ids = LlamaForCausalLM(config).eval(), torch.randint(40, (1, 5))
    burnish.save_model(burnish.compile(llama, {"input_ids": ids}, **options), folder / "llama")
    tokens = llama.generate(ids, max_new_tokens=8, do_sample=False)
    np.savez(folder / "llama.npz", ids=ids, logits=llama(ids).logits, tokens=tokens)


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
