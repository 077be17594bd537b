"""Files that people mistake for a model or an engine, and what the message must say of each."""

import io
import pickle
import zipfile

from graphs import MLP


def pytorch_checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": [1.0]}, protocol=2))
    return buffer.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 90387606\n" % (
    b"7" * 64
)

NOT_MODELS = {
    "empty": (b"", "empty"),
    "truncated": (MLP.SerializeToString()[:3000], "truncated"),
    "text": (b"These are my notes on the model.\n", "not an ONNX model"),
    "lfs-pointer": (LFS_POINTER, "Git LFS"),
    "pytorch-checkpoint": (pytorch_checkpoint(), "PyTorch"),
    "tensorrt-plan": (b"ftrt" + bytes(4096), "TensorRT"),
}
