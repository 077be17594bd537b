"""Holds one engine to its promises under load: right results, flat memory, and a prompt Ctrl-C.

It exits with 1 if a target is missed. Nothing else may use the GPU meanwhile.
"""

from __future__ import annotations

import argparse
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from torch import nn

import burnish
from installed import COMMAND
from verdicts import verdict

THREADS, CALLS, MOST_GROWTH_MIB, LONGEST_STOP = 8, 10_000, 8, 2
WIDTH = 128


def export_encoder(path: Path) -> None:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 256 + 64 * i, batch_first=True) for i in range(2)
    ]
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    example = (torch.randn(3, 7, WIDTH),)
    model = nn.Sequential(*layers).eval()
    torch.onnx.export(model, example, path, input_names=["x"], dynamic_shapes=sizes, verbose=False)


def used_mib(device: str) -> np.ndarray:
    """On the host, and on the GPU."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info()
    return np.array([pages * resource.getpagesize(), total - free]) / 2**20


def judge_load(path: Path, device: str) -> bool:
    shapes = {"x": ((1, 1, WIDTH), (2, 16, WIDTH), (4, 40, WIDTH))}
    engine = burnish.build(path, device=device, shapes=shapes, optimization_level=1, progress=False)
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    # More shapes than a context keeps, so that it must also forget some.
    inputs = [
        {"x": random.standard_normal((rows, length, WIDTH), np.float32)}
        for rows in range(1, 5)
        for length in range(1, 41, 2)
    ]
    wanted = [session.run(None, each)[0] for each in inputs]

    def error_of_call(number: int) -> float:
        [result] = engine.run(inputs[number]).values()
        return np.linalg.norm(result - wanted[number]) / np.linalg.norm(wanted[number])

    def errors_of_thread(count: int, seed: int) -> float:
        numbers = np.random.default_rng(seed).integers(len(inputs), size=count)
        return np.max([error_of_call(number) for number in numbers])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(errors_of_thread, [CALLS // THREADS // 2] * THREADS, range(THREADS)))
        before = used_mib(engine.device)
        seeds = range(THREADS, 2 * THREADS)
        error = np.max(list(pool.map(errors_of_thread, [CALLS // THREADS] * THREADS, seeds)))
        host, gpu = used_mib(engine.device) - before
    return verdict(
        error < 1e-4 and max(host, gpu) < MOST_GROWTH_MIB,
        f"{CALLS} calls of {len(inputs)} shapes from {THREADS} threads on {engine.device}: the "
        f"largest error is {error:.1e}, and memory grew {host:.1f} MiB on the host and {gpu:.1f} "
        "on the GPU",
    )


def judge_ctrl_c(model: Path, device: str, folder: Path, delays: list[float]) -> bool:
    script = f"import burnish; burnish.build({str(model)!r}, device={device!r}, progress=False)"
    commands = {
        "the command": [
            COMMAND,
            "build",
            model,
            "--device",
            device,
            "-q",
            "-o",
            folder / "m.engine",
        ],
        "Python": [sys.executable, "-c", script],
    }
    passed = True
    for name, command in commands.items():
        waits = []
        for delay in delays:
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as process:
                time.sleep(delay)
                process.send_signal(signal.SIGINT)
                start = time.perf_counter()
            if process.returncode == -signal.SIGINT:
                waits.append(time.perf_counter() - start)
        passed &= verdict(
            bool(waits) and max(waits) < LONGEST_STOP,
            f"Ctrl-C stopped {len(waits)} builds by {name} within {max(waits, default=0):.2f} s",
        )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--interrupt", type=Path, metavar="MODEL", help="one with a long build")
    parser.add_argument("--after", type=float, nargs="+", default=[0.5, 1, 2], metavar="SECONDS")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        export_encoder(path := Path(scratch, "encoder.onnx"))
        passed = judge_load(path, args.device)
        if args.interrupt:
            passed &= judge_ctrl_c(args.interrupt, args.device, Path(scratch), args.after)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
