"""Runs a model once in ONNX Runtime for `burnish compare`, or with no argument prints its version.

The folder holds inputs.npz, and outputs.pb: a ModelProto with nothing but further outputs, which
protobuf merges into the model when it is appended. The results go into results.npz.
"""

import os
import sys
import zipfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime

NUMPY_TYPES = ["float", "double", "float16", "bool"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]


def run(model: Path, folder: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.absolute().parent)
    )
    more = (folder / "outputs.pb").read_bytes()
    source = model.read_bytes() + more if more else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    readable = {f"tensor({name})" for name in NUMPY_TYPES}
    names = [output.name for output in session.get_outputs() if output.type in readable]
    results = session.run(names, dict(np.load(folder / "inputs.npz")))
    # numpy.savez takes the names as keywords, and so not all of them.
    with zipfile.ZipFile(folder / "results.npz", "w") as archive:
        for name, result in zip(names, results, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, result)


if len(sys.argv) == 1:
    print(onnxruntime.__version__, Path(onnxruntime.__file__).parent)
else:
    run(Path(sys.argv[1]), Path(sys.argv[2]))
