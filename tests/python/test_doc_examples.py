"""Runs every example in the README and the docs, in an empty folder and on small models."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import burnish
import trtexec_logs
from command_line import PREFIX, call
from doc_pages import PAGES, ROOT, blocks_of, languages_of, run_python, script_of
from graphs import normal, parse, reference, relative_error

WHOLE = ["pytorch.md", "from-torch2trt.md", "from-speedster.md", "quantization.md"]
SHELL = ["README.md", "cli.md", "comparing.md", "gpu.md", "plugins.md", "profiling.md"]
SHELL += ["quantization.md", "trtexec.md"]
# These have tests of their own: below, or in test_ray.py, test_serve.py and test_packages.py.
OTHERS = {
    "python": "README.md diffusers.md from-torch-tensorrt.md hugging-face.md memory.md "
    "padded-outputs.md python.md pytorch-operators.md serving.md state.md",
    "sh": "cpp.md install.md serving.md",
    "cpp": "cpp.md plugins.md",
}

IMAGES = parse(
    """(float[n,3,224,224] x) => (float[n,4] y) {
        conv = Conv<strides = [16, 16]>(x, kernel)
        relu = Relu(conv)
        y = ReduceMean<keepdims = 0>(relu, axes)
    }""",
    kernel=normal(4, 3, 2, 2) / 4,
    axes=np.array([2, 3]),
)
X = normal(8, 3, 224, 224)


def test_no_example_is_left_out():
    tested = {(page, kind) for kind, pages in OTHERS.items() for page in pages.split()}
    tested |= {(page, "python") for page in WHOLE} | {(page, "sh") for page in SHELL}
    # A block of text is a diagram, an output, or another tool's command.
    assert {(page, x) for page in PAGES for x in languages_of(page) if x != "text"} == tested


def test_every_link_leads_somewhere():
    for path in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), (path.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
                assert anchor in anchors, (path.name, file, anchor)


@pytest.fixture
def files(device, scratch):
    """The examples take a GPU if there is one, so each runs under one value of `device`."""
    if torch.cuda.is_available() != (device == "cuda"):
        pytest.skip("the examples choose the other device")
    onnx.save(IMAGES, "model.onnx")
    np.save("photo.npy", X[:1])
    Path("samples").mkdir()
    for number in range(4):
        np.save(f"samples/{number}.npy", X[number : number + 1])


@pytest.fixture
def run(files):
    return run_python


@pytest.mark.parametrize(
    "page", [*WHOLE, pytest.param("hugging-face.md", marks=pytest.mark.pretrained)]
)
def test_the_examples_run(run, page):
    run(page)


def test_the_readme(run):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2, 16), torch.nn.ReLU()).eval()
    module, x = module.requires_grad_(False), torch.from_numpy(X[:1])
    names = run("README.md", {"x": x, "module": module, "samples": [((x,), 0)] * 4})
    assert relative_error(names["outputs"]["y"], reference(IMAGES, {"x": X[:1]})["y"]) < 5e-3
    assert relative_error(names["fast"](x), module(x)) < 5e-2


def test_the_python_page(run):
    given = {"x": X, "weight": normal(8, 32), "bias": normal(8), "model": IMAGES, "torch": torch}
    names = run("python.md", given)
    assert relative_error(names["y"], reference(IMAGES, {"x": X})["y"]) < 5e-3


def test_the_memory_page(run, device):
    linear = torch.nn.Linear(4096, 8).half().to(device)
    other = burnish.Network(23)
    x = other.add_input("x", "float16", ["batch", 4096])
    weight = other.add_node("Transpose", [other.add_constant(2 * linear.weight.detach())])
    other.add_output("y", other.add_node("MatMul", [x, weight]))
    given = {"burnish": burnish, "linear": linear, "network_with_merged_lora": other}
    names, inputs = run("memory.md", given), {"x": normal(2, 4096).astype(np.float16)}
    before, after = (names[engine].run(inputs)["y"] for engine in ("engine", "tuned"))
    assert relative_error(after, 2 * before) < 5e-3


def test_the_padded_outputs_page(run):
    detector = """(float[9,4] image) => (float[k,4] boxes, float[k] scores) {
        best = ReduceMax<keepdims = 0>(image, last)
        kept = Greater(best, least)
        boxes = Compress<axis = 0>(image, kept)
        scores = Compress<axis = 0>(best, kept)
    }"""
    onnx.save(parse(detector, last=np.array([1]), least=np.float32(1)), "detector.onnx")
    image = normal(9, 4)
    boxes = run("padded-outputs.md", {"burnish": burnish, "image": image})["boxes"]
    assert np.array_equal(boxes, image[image.max(1) > 1])


def test_the_state_page(run):
    outputs = run("state.md", {"burnish": burnish})["engine"].outputs
    assert [output.overwrites for output in outputs] == [None, "keys", "values"]


def test_the_diffusers_page(run, device, monkeypatch):
    import diffusion

    pipe = diffusion.make_pipeline(device, torch.float32, tiny=True)
    # These are diffusers' own, and need peft.
    for name in ("load_lora_weights", "fuse_lora", "unload_lora_weights"):
        monkeypatch.setattr(type(pipe), name, lambda *args, **named: None)
    names = run("diffusers.md", {"pipe": pipe}, lambda script: script.replace("=20", "=2"))
    assert names["fast"]("a fox", num_inference_steps=2).images[0].size == names["image"].size


def test_the_converter_is_one_that_the_package_has():
    sources = "".join(path.read_text() for path in (ROOT / "python").rglob("aten/*.py"))
    assert all(block in sources for block in blocks_of("pytorch-operators.md", "python"))


def run_shell(script):
    """The timings are cut short, and `diff` may find a slowdown."""
    prelude = """set -euo pipefail
    burnish() {
      case $1 in
        bench | profile | report) command burnish "$@" --warmup 0 --seconds 0.05 ;;
        diff) command burnish "$@" --warmup 0 --seconds 0.05 || (($? == 1)) ;;
        *) command burnish "$@" ;;
      esac
    }
    """
    Path("bin").mkdir(exist_ok=True)
    path = f"{Path('bin').resolve()}:{PREFIX}/bin:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-xc", prelude + script],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path, "HOME": os.getcwd()},
    )
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-3000:]
    return result.stdout


@pytest.fixture
def checkout(files):
    for name in ("examples", "include", "tests"):
        Path(name).symlink_to(ROOT / name)
    Path(".venv").symlink_to(PREFIX)


@pytest.mark.parametrize("page", SHELL)
def test_the_commands_run(page, checkout):
    from test_plugins import GATED

    text = """(int64[n,t] input_ids, int64[n,t] attention_mask) => (int64[n,t] y) {
        y = Mul(input_ids, attention_mask)
    }"""
    onnx.save(parse(text), "bert.onnx")
    onnx.save(GATED, "gated.onnx")
    call("build model.onnx -o model.engine -O 0")
    for name in ("old.engine", "new.engine"):
        shutil.copy("model.engine", name)
    for version in ("8.6", "10.3"):
        Path(f"trtexec-{version}.log").write_text(trtexec_logs.log(version, 2.0))
    # The README's first commands are what has led here.
    run_shell(re.sub(r"(?m)^(make|source) .*", "", script_of(page, "sh")))


def test_a_cmake_project_finds_the_installed_library(checkout):
    assert "scores: 1x16x5 on" in run_shell(script_of("cpp.md", "sh"))


def test_the_cpp_fragments_run(checkout):
    """Each is a block of one function, after what the text says that the reader has."""
    build, calibrate, define, load, enqueue = blocks_of("cpp.md", "cpp")
    Path("page.cpp").write_text(f"""#include <burnish/burnish.h>
        int main() {{
          {build}
          {{ const auto network = burnish::Network::from_onnx("model.onnx"); {calibrate} }}
          const auto weight = burnish::random_tensor(burnish::DType::float32, {{8, 32}});
          {{ {define} burnish::build(network); }}
          {load}
          const auto x = engine.allocate(8 * 3 * 224 * 224 * 4), y = engine.allocate(8 * 4 * 4);
          void *x_data = x.get(), *y_data = y.get(), *stream = nullptr;
          {enqueue}
          return context.output("y").shape != burnish::Shape{{8, 4}};
        }}""")
    Path("plugin.cpp").write_text(*blocks_of("plugins.md", "cpp"))
    run_shell("""g++ -std=c++17 -fsyntax-only -Iinclude plugin.cpp
        g++ -std=c++17 page.cpp -Iinclude -L.venv/lib -lburnish -Wl,-rpath,.venv/lib && ./a.out""")


def shrunk(script):
    small = "ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])"
    return script.replace("resnet50()", small).replace("224, 224", "32, 32")


@pytest.mark.parametrize(
    "edit", [shrunk, pytest.param(str, marks=pytest.mark.full_size, id="resnet50")]
)
def test_a_torch_tensorrt_script_runs_with_its_import_changed(run, edit, caplog):
    names = run("from-torch-tensorrt.md", edit=edit)
    optimized, scores, x = names["optimized"], names["scores"], names["x"]
    assert (len(optimized.engines), optimized.report.left) == (1, ())
    assert "none left in PyTorch" in caplog.text
    assert Path("timing.cache").stat().st_size > 0
    assert scores.dtype == torch.half
    assert torch.equal(names["loaded"](x), scores)
    with torch.no_grad():
        wanted = names["model"].float()(x.float())
    assert (scores - wanted).norm() < 5e-3 * wanted.norm()
