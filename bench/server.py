"""Runs `burnish serve` on loopback, and calls it with NVIDIA's client."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from installed import COMMAND


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(model: Path, flags: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Gives the address once the server is ready, and its process."""
    port = free_port()
    command = [COMMAND, "serve", model, "--port", str(port), *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("serving ") for line in process.stdout):
                raise RuntimeError(f"burnish serve ended with {process.wait()}")
            yield f"127.0.0.1:{port}", process
        finally:
            process.terminate()
            process.communicate()


def triton_inputs(arrays: dict[str, np.ndarray], binary: bool = True) -> list[triton.InferInput]:
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return inputs
