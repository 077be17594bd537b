"""Loads a model in one runtime and runs it. Prints the peak resident MiB, and the load's seconds.

    python bench/cpu_memory.py burnish|onnxruntime MODEL.onnx THREADS

The inputs are in MODEL.npz. The process imports nothing else, and its whole peak counts.
"""

import functools
import re
import sys
import time
from pathlib import Path

import numpy as np


def main(runtime: str, path: Path, threads: int) -> None:
    inputs = dict(np.load(path.with_suffix(".npz")))
    start = time.perf_counter()
    if runtime != "onnxruntime":
        import burnish

        run = burnish.build(path, device="cpu", threads=threads, progress=False).run
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        run = functools.partial(session.run, None)
    seconds = time.perf_counter() - start
    for _ in range(3):
        run(inputs)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(int(peak) / 1024, seconds)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
