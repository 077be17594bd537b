"""Writes the stored engines and timing cache, their model, its inputs, and ONNX Runtime's outputs.

They stand for the files that users have saved, so every later release must load them as they are.
For a new format version, add others under a new name: make_stored_engine.py NAME.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import burnish

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
stored (float[batch, 3, 8, 8] image, int64[batch, 16] tokens)
    => (float[batch, 16, 5] scores, float[batch, 8, 4, 4] features)
<int64[3] flat = {0, 8, 16}, int64[4] split = {0, 16, 2, 4}, int64[3] joined = {0, 16, 8},
 float scale = {0.5}>
{
    conv = Conv <pads = [1, 1, 1, 1]> (image, filters, bias)
    relu = Relu (conv)
    features = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (relu)
    columns = Reshape (features, flat)
    patches = Transpose <perm = [0, 2, 1]> (columns)
    words = Gather (table, tokens)
    mixed = Add (patches, words)
    normed = LayerNormalization (mixed, gain, shift)
    q0 = MatMul (normed, wq)
    k0 = MatMul (normed, wk)
    v0 = MatMul (normed, wv)
    q1 = Reshape (q0, split)
    k1 = Reshape (k0, split)
    v1 = Reshape (v0, split)
    q = Transpose <perm = [0, 2, 1, 3]> (q1)
    k = Transpose <perm = [0, 2, 3, 1]> (k1)
    v = Transpose <perm = [0, 2, 1, 3]> (v1)
    logits = MatMul (q, k)
    scaled = Mul (logits, scale)
    weights = Softmax (scaled)
    heads = MatMul (weights, v)
    moved = Transpose <perm = [0, 2, 1, 3]> (heads)
    attended = Reshape (moved, joined)
    scores = MatMul (attended, head)
}
"""

WIDER_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
wider (float[batch, 16, 4, 4] x) => (float[batch, 4, 4, 16] y) {
    conv = Conv <pads = [1, 1, 1, 1]> (x, filters)
    relu = Relu (conv)
    pixels = Transpose <perm = [0, 2, 3, 1]> (relu)
    y = MatMul (pixels, head)
}
"""

WEIGHTS = {
    "filters": (8, 3, 3, 3),
    "bias": (8,),
    "table": (10, 8),
    "gain": (8,),
    "shift": (8,),
    "wq": (8, 8),
    "wk": (8, 8),
    "wv": (8, 8),
    "head": (8, 5),
}


def write_model(folder: Path, name: str) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    for weight, shape in WEIGHTS.items():
        values = random.uniform(-1, 1, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, weight))
    onnx.checker.check_model(model, full_check=True)
    model_path = folder / f"{name}.onnx"
    onnx.save(model, model_path)

    inputs = {
        "image": random.uniform(-1, 1, (3, 3, 8, 8)).astype(np.float32),
        "tokens": random.integers(0, 10, (3, 16)),
    }
    scores, features = onnxruntime.InferenceSession(str(model_path)).run(None, inputs)
    for port, array in {**inputs, "scores": scores, "features": features}.items():
        np.save(folder / f"{name}_{port}.npy", array)
    np.savez_compressed(folder / f"{name}_inputs.npz", **inputs)


def write_quantized(path: Path) -> None:
    """The other model's layers are too narrow to be quantized."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(WIDER_MODEL)
    for weight, shape in {"filters": (32, 16, 3, 3), "head": (32, 16)}.items():
        values = random.uniform(-0.2, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, weight))
    inputs = {"x": random.uniform(-1, 1, (3, 16, 4, 4)).astype(np.float32)}
    [y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    engine = burnish.build(model, device="cpu", quantize="int8", calibration=[inputs])
    engine.save(path)
    np.savez(path.with_suffix(".npz"), **inputs, exact=y, quantized=engine.run(inputs)["y"])


def main(name: str = "stored") -> None:
    """Writes only the files that are missing."""
    folder = Path(__file__).parent
    model = folder / f"{name}.onnx"
    if not model.exists():
        write_model(folder, name)
    inputs = dict(np.load(folder / f"{name}_inputs.npz"))
    kinds = {
        "": {},
        "_plain": {"shapes": {port: array.shape for port, array in inputs.items()}},
    }
    for suffix, options in kinds.items():
        if not (path := folder / f"{name}{suffix}.engine").exists():
            burnish.build(model, device="cpu", **options).save(path)
    if not (path := folder / f"{name}_quantized.engine").exists():
        write_quantized(path)
    if not (cache := folder / f"{name}.cache").exists():
        burnish.build(model, device="cpu", timing_cache=cache)


if __name__ == "__main__":
    main(*sys.argv[1:])
