"""Writes the fuzzers' first inputs, from the tests' own files and models: fuzz_seeds.py FOLDER."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import numpy_helper

import burnish
import graphs
import node_damage
import quantizable
import trtexec_logs
from command_line import BRIEFLY, call

DATA = Path(__file__).parents[1] / "data"
LARGEST = 32768


def stored(pattern):
    return [path.read_bytes() for path in sorted(DATA.rglob(pattern))]


def saved(write):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "file"))
        return path.read_bytes()


def in_memory(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def seeds():
    small = [graphs.MLP, graphs.CONV, quantizable.DENSE]
    models = stored("*.onnx") + [model.SerializeToString() for model in small]
    sources = [*sorted(DATA.rglob("*.onnx")), *small]
    engines = [burnish.build(model, device="cpu", optimization_level=0) for model in sources]
    engines += [burnish.build(quantizable.DENSE, device="cpu", quantize="int4-weights")]
    # One model for each form of each operator, so that the fuzzers start inside every importer.
    for _, model in node_damage.intact_models(3):
        models.append(model.SerializeToString())
        with contextlib.suppress(burnish.InputError):
            engines.append(burnish.build(model, device="cpu", optimization_level=0, progress=False))
    arrays = [graphs.normal(2, 3), np.arange(6, dtype=">i4").reshape(2, 3).T, np.ones(3, bool)]
    layers = {"Conv_0 + Relu_1": 1.5, trtexec_logs.reformat(8, "input", 0, "Gemm_2"): 0.25}
    logs = [trtexec_logs.log(version, 2.0, layers) for version in trtexec_logs.VERSIONS]
    logs += [paste(logs[0]) for paste in trtexec_logs.PASTINGS.values()]
    logs += [call(f"profile {DATA}/stored.engine --device cpu {BRIEFLY} --json").stdout]
    ranges = burnish.load(DATA / "stored_quantized.engine", device="cpu").calibration
    return {
        "onnx": models,
        "engine": stored("*.engine") + [saved(engine.save) for engine in engines],
        "cache": stored("*.cache"),
        "tensor": stored("*.np[yz]")
        + stored("*.pb")
        + [in_memory(np.save, array) for array in arrays]
        + [in_memory(save, *arrays) for save in (np.savez, np.savez_compressed)]
        + [numpy_helper.from_array(arrays[0]).SerializeToString()],
        "log": [log if isinstance(log, bytes) else log.encode() for log in logs]
        + [saved(ranges.save)],
    }


if __name__ == "__main__":
    for reader, files in seeds().items():
        (folder := Path(sys.argv[1], reader)).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(file for file in files if len(file) <= LARGEST):
            (folder / str(number)).write_bytes(data)
