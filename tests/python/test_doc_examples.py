"""Runs the Python blocks of a page in order, as one script in an empty directory."""

import re
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ["pytorch.md", "from-torch2trt.md", "from-speedster.md", "quantization.md"]
PAGES += [pytest.param("hugging-face.md", marks=pytest.mark.pretrained)]


def script_of(page):
    """Every other line is blanked, so that a traceback gives the page's line numbers."""
    text = (DOCS / page).read_text()
    parts = re.split(r"^```python\n(.*?)^```$", text, flags=re.M | re.S)
    assert len(parts) > 1, f"{page} has no example"
    return "".join(
        f"\n{part}" if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts)
    )


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """The examples take a GPU if there is one, so each runs under one value of `device`."""
    if torch.cuda.is_available() != (device == "cuda"):
        pytest.skip("the examples choose the other device")
    monkeypatch.chdir(tmp_path)

    def run_page(page, edit=lambda script: script):
        names = {"__name__": "__main__"}
        exec(compile(edit(script_of(page)), DOCS / page, "exec"), names)
        return names

    return run_page


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(run, page):
    run(page)


def shrunk(script):
    small = "ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])"
    return script.replace("resnet50()", small).replace("224, 224", "32, 32")


@pytest.mark.parametrize(
    "edit", [shrunk, pytest.param(str, marks=pytest.mark.full_size, id="resnet50")]
)
def test_a_torch_tensorrt_script_runs_with_its_import_changed(run, edit, caplog):
    names = run("from-torch-tensorrt.md", edit)
    optimized, scores, x = names["optimized"], names["scores"], names["x"]
    assert (len(optimized.engines), optimized.report.left) == (1, ())
    assert "none left in PyTorch" in caplog.text
    assert Path("timing.cache").stat().st_size > 0
    assert scores.dtype == torch.half
    assert torch.equal(names["loaded"](x), scores)
    with torch.no_grad():
        wanted = names["model"].float()(x.float())
    assert (scores - wanted).norm() < 5e-3 * wanted.norm()
