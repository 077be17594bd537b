"""Models that an earlier release saved still load, and still give PyTorch's results."""

from pathlib import Path

import numpy as np
import pytest
import torch

import burnish

FOLDERS = sorted((Path(__file__).parents[1] / "data").glob("saved_models_*"))
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def load(folder, name, device):
    model = burnish.load_model(folder / name, device=device, tune="never", progress=False)
    with np.load(folder / f"{name}.npz") as arrays:
        return model, {key: torch.from_numpy(value).to(device) for key, value in arrays.items()}


def test_a_module_with_state_and_a_part_in_pytorch(folder, device):
    model, kept = load(folder, "module", device)
    total = torch.zeros_like(kept["total"])
    torch.testing.assert_close(model(kept["x"], total), {"y": kept["y"]}, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(total, kept["total"], rtol=1e-4, atol=1e-4)


def test_a_language_model(folder, device):
    model, kept = load(folder, "llama", device)
    torch.testing.assert_close(model(kept["ids"]).logits, kept["logits"], rtol=1e-4, atol=1e-4)
    tokens = model.generate(kept["ids"], max_new_tokens=8, do_sample=False)
    assert torch.equal(tokens, kept["tokens"])
