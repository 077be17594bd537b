"""Installing Burnish. Those that are marked `packaging` take the last commit, and many minutes."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from doc_pages import ROOT, blocks_of

WITH_PIP, WITH_CMAKE = blocks_of("install.md", "sh")
# It prints the device that it used.
USE = f"""
import burnish, numpy as np, subprocess, sys
data = "{ROOT}/tests/data"
burnish.build(data + "/stored.onnx").save("a.engine")
command = [sys.prefix + "/bin/burnish", "build", data + "/stored.onnx", "-o", "b.engine"]
subprocess.run(command, check=True, capture_output=True)
for name in "ab":
    engine = burnish.load(name + ".engine")
    scores = engine.run(dict(np.load(data + "/stored_inputs.npz")))["scores"]
    np.testing.assert_allclose(scores, np.load(data + "/stored_scores.npy"), atol=1e-4)
assert burnish.__file__.startswith(sys.prefix)
maps = open("/proc/self/maps").readlines()
assert all(sys.prefix in line for line in maps if "libfmt" in line or "libhwy" in line)
print(engine.device)
"""


def run(*command, status=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


def configure(*flags, status=0):
    words = ["cmake", "-S", ROOT, "-B", "build", "-G", "Ninja", "-DBURNISH_PYTHON=OFF", *flags]
    return run(*words, status=status)


def hiding(*headers):
    """Has CMake search a copy of the system's headers that lacks these, and nowhere else."""
    root = Path("root").resolve()
    (root / "usr/include").mkdir(parents=True)
    for entry in Path("/usr/include").iterdir():
        if entry.name not in headers:
            (root / "usr/include" / entry.name).symlink_to(entry)
    return f"-DCMAKE_FIND_ROOT_PATH={root}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"


needs_tools = pytest.mark.skipif(not shutil.which("flatc"), reason="the build's tools are missing")


@needs_tools
def test_a_build_that_lacks_packages_prints_one_command_for_all(scratch):
    log = " ".join(configure(*hiding("xxhash.h", "protozero"), status=1).split())
    assert "not found: protozero/pbf_reader.hpp, xxhash.h." in log
    packages = (ROOT / "requirements/debian.txt").read_text().splitlines()[1:]
    assert f"sudo apt-get install {' '.join(packages)}" in log


@needs_tools
def test_a_build_without_cuda_headers_is_for_the_cpu_and_says_so(scratch):
    flags = hiding("cuda.h")
    assert "Building for the CPU only" in configure(*flags, "-DBURNISH_BATCHES=OFF")
    compiled = Path("build/compile_commands.json").read_text()
    assert "cuda/absent.cpp" in compiled
    assert "cuda/driver.cpp" not in compiled
    assert "were not found: cuda.h" in configure("-DBURNISH_CUDA=ON", status=1)


def test_pip_and_make_build_with_the_same_versions():
    wanted = (ROOT / "pyproject.toml").read_text().split("[project]")[0]
    lines = [(ROOT / "requirements" / name).read_text() for name in ("build.txt", "alone.txt")]
    pins = [line for line in "".join(lines).splitlines() if line.startswith(("nvidia", "nanob"))]
    assert pins
    assert all(f'"{pin}"' in wanted for pin in pins)


def environment(folder):
    """PYTHON names the interpreter to build for."""
    run(os.environ.get("PYTHON", sys.executable), "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """An environment that pip installed the commit in, and the wheel that it built to do so."""
    folder = tmp_path_factory.mktemp("from git")
    programs, commit = environment(folder / "env"), run("git", "-C", ROOT, "rev-parse", "HEAD")
    source = f"git+file://{ROOT}@{commit.strip()}"
    settings = {"PATH": f"{programs}:{os.environ['PATH']}", "PIP_CACHE_DIR": str(folder / "cache")}
    settings = {k: v for k, v in os.environ.items() if k != "PIP_NO_CACHE_DIR"} | settings
    run(programs / "pip", "install", source, cwd=folder, env=settings)
    [wheel] = (folder / "cache").rglob("burnish-*.whl")
    # The page's command, without a second build.
    run("bash", "-ec", WITH_PIP.replace(".[", f"{wheel}["), cwd=folder, env=settings)
    (ROOT / "build/dist").mkdir(exist_ok=True)
    return programs, Path(shutil.copy(wheel, ROOT / "build/dist"))


@pytest.mark.packaging
def test_pip_installs_from_git(from_git, scratch):
    programs, _ = from_git
    assert run(programs / "python", "-c", USE).startswith(("cpu", "cuda"))
    found = [line for line in run(programs / "burnish", "doctor").splitlines() if ".so" in line]
    assert sum(f"{programs.parent}/lib" in line and "/nvidia/" in line for line in found) == 4
    assert "pip install" in run(programs / "burnish", "serve", "a.engine", status=3)


@pytest.mark.packaging
def test_the_wheel_is_all_that_an_environment_needs(from_git, scratch):
    programs, wheel = environment(Path("env").resolve()), from_git[1]
    names = zipfile.ZipFile(wheel).namelist()
    assert {"burnish/py.typed", "burnish/_core.pyi", "burnish/bin/burnish"} <= set(names)
    run(programs / "pip", "install", wheel)
    assert run(programs / "python", "-c", USE).startswith(("cpu", "cuda"))
    Path("trtexec").symlink_to(programs / "burnish")
    assert "PASSED" in run("./trtexec", "--loadEngine=a.engine", "--duration=0")
    run(programs / "pip", "install", "--dry-run", f"{wheel}[ray]")


@pytest.mark.packaging
def test_cmake_installs_a_library_that_another_project_links(scratch):
    run("git", "clone", ROOT, "source")
    home = Path.cwd()
    run("bash", "-ec", WITH_CMAKE, cwd="source", env=os.environ | {"HOME": str(home)})
    shutil.copytree("source/examples", "mine")
    shutil.rmtree("source")
    run("cmake", "-S", "mine", "-B", "build", f"-DCMAKE_PREFIX_PATH={home}/.local")
    run("cmake", "--build", "build")
    model = ROOT / "tests/data/stored.onnx"
    assert "scores: 1x16x5 on" in run("build/build_and_run", model, "m.engine")
    assert "scores" in run(".local/bin/burnish", "run", "m.engine")
