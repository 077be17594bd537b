"""Inputs of the command, as people save them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from command_line import call
from graphs import MLP, mlp_inputs, parse, reference, relative_error

pytestmark = pytest.mark.usefixtures("scratch")
X, OFFSET = mlp_inputs().values()
WANTED = reference(MLP, mlp_inputs())["y"]
FOLDER = Path("données d'été")

FORMS = {
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "float64.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f8"))),
    "named.npz": lambda path: np.savez(path, other=OFFSET, x=X),
    "unnamed.npz": lambda path: np.savez_compressed(path, X),
    "proto.pb": lambda path: onnx.save_tensor(onnx.numpy_helper.from_array(X), path),
    "bytes.bin": X.tofile,
}


@pytest.fixture(autouse=True)
def files(scratch):
    FOLDER.mkdir()
    onnx.save(MLP, FOLDER / "mon modèle.onnx")
    np.save("offset.npy", OFFSET)


def run(inputs, status=0):
    line = f'run "{FOLDER}/mon modèle.onnx" --device cpu -O 0 -o "y={FOLDER}/résultat.npy" {inputs}'
    log = call(line, status).stderr
    return log if status else np.load(FOLDER / "résultat.npy")


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_result(name):
    FORMS[name](FOLDER / name)
    assert relative_error(run(f'-i "x={FOLDER / name}" -i offset=offset.npy'), WANTED) < 1e-5


def test_one_archive_may_hold_every_input():
    np.savez_compressed("all.npz", x=X.astype(np.float64), offset=OFFSET)
    assert relative_error(run("-i all.npz"), WANTED) < 1e-5


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda p: np.save(p, X.astype("f8") * 1e300), "does not fit float32"),
        ("x.npy", lambda p: np.save(p, np.full((5, 32), 2**24 + 1)), "does not fit float32"),
        ("x.npy", lambda p: np.save(p, X.astype(complex)), "not a plain number"),
        ("x.npz", lambda p: np.savez(p, a=X, b=X), 'no array "x" among [a, b]'),
        ("x.bin", X.ravel()[:-1].tofile, "636 bytes"),
        ("x.txt", lambda p: np.savetxt(p, X), "use numpy.save"),
    ],
)
def test_a_file_that_cannot_serve_says_why(name, write, cause):
    write(name)
    log = run(f"-i x={name} -i offset=offset.npy", 2)
    assert name in log
    assert cause in log


@pytest.mark.parametrize(
    ("takes", "given", "fits"),
    [
        ("int64", np.array([-7, 2**31 - 1], np.int32), True),
        ("int32", np.array([-(2**31), 5]), True),
        ("int32", np.array([0, 2**31]), False),
        ("int64", np.array([3.0, -2.0]), True),
        ("int64", np.array([3.5, 1]), False),
        ("int64", np.array([np.nan, 1]), False),
        ("int64", np.array([1, 2**63], np.uint64), False),
        ("uint8", np.array([1, -1]), False),
        ("bool", np.array([1, 0]), True),
        ("bool", np.array([1, 2]), False),
        ("float16", np.array([-np.inf, 0.5]), True),
        ("float16", np.array([1, 7e4]), False),
    ],
)
def test_only_a_harmless_conversion_is_made(takes, given, fits):
    onnx.save(parse(f"({takes}[2] x) => ({takes}[2] y) {{ y = Identity(x) }}"), "m.onnx")
    np.save("x.npy", given)
    result = call("run m.onnx --device cpu -i x.npy -o y.npy", 0 if fits else 2)
    assert np.array_equal(np.load("y.npy"), given) if fits else "does not fit" in result.stderr
