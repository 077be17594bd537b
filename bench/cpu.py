"""Times Burnish beside a fully optimized ONNX Runtime on the CPU, and holds it to its targets.

The two take turns, so that other load on the machine slows both alike. The tables go to standard
output. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import burnish
import cpu_models
from cpu_models import MODELS, OTHERS, Inputs
from installed import COMMAND
from names import matching
from timing import wall_ms
from verdicts import verdict

LEAST_MEAN, LEAST_ROW, LARGEST_ERROR, LONGEST_BUILD = 1.15, 0.95, 1e-4, 20
TURN_SECONDS = 0.15
# ONNX Runtime's workers spin for a while after a run, and would take a core from the next turn.
PAUSE_SECONDS = 0.2

Run = Callable[[], list[np.ndarray]]


@dataclass
class Row:
    name: str
    threads: int
    ours: float
    theirs: float
    error: float
    share_of_peak: float
    our_memory: float
    their_memory: float
    build_seconds: float

    def __str__(self) -> str:
        return (
            f"| {self.name} | {self.threads} | {self.theirs:.1f} | {self.ours:.1f} "
            f"| {self.theirs / self.ours:.2f} | {self.share_of_peak:.2f} | {self.error:.1e} "
            f"| {self.their_memory:.0f} | {self.our_memory:.0f} | {self.build_seconds:.1f} |"
        )


def median_milliseconds(contenders: list[Run], turns: int) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(turns):
        for run, samples in zip(contenders, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            count = max(1, round(1e3 * TURN_SECONDS / wall_ms(run)))
            samples += [wall_ms(run) for _ in range(count)]
    return [statistics.median(samples) for samples in times]


def our_run(engine: burnish.Engine, inputs: Inputs) -> Run:
    return lambda: list(engine.run(inputs).values())


def their_run(path: Path, inputs: Inputs, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, inputs)


def error_of(run: Run, reference: Run) -> float:
    pairs = zip(run(), reference(), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def work_and_peak(path: Path, threads: int) -> tuple[float, float]:
    """The model's operations, as if nothing saved any, and the processor's in a second."""
    flags = f"--device cpu --threads {threads} -O 0 --seconds 0 --iterations 1 --json"
    profile = json.loads(output_of(COMMAND, "profile", path, *flags.split()))
    return sum(layer["flops"] for layer in profile["layers"]), profile["ceilings"]["fp32"]


def footprint(runtime: str, path: Path, threads: int) -> list[float]:
    script = Path(__file__).with_name("cpu_memory.py")
    return list(map(float, output_of(sys.executable, script, runtime, path, threads).split()))


def measure(name: str, folder: Path, threads: int, turns: int) -> Row:
    path, inputs = cpu_models.export(name, folder)
    our_memory, build_seconds = footprint("burnish", path, threads)
    their_memory, _ = footprint("onnxruntime", path, threads)
    work, peak = work_and_peak(path, threads)
    engine = burnish.build(path, device="cpu", threads=threads, progress=False)
    runs = [our_run(engine, inputs), their_run(path, inputs, threads)]
    ours, theirs = median_milliseconds(runs, turns)
    share = work / (ours / 1e3) / peak
    error = error_of(*runs)
    return Row(name, threads, ours, theirs, error, share, our_memory, their_memory, build_seconds)


def judge(rows: list[Row]) -> bool:
    passed = True
    for threads in sorted({row.threads for row in rows}):
        gains = [x.theirs / x.ours for x in rows if x.threads == threads and x.name in MODELS]
        if not gains:
            continue
        mean = statistics.geometric_mean(gains)
        passed &= verdict(
            mean >= LEAST_MEAN and min(gains) >= LEAST_ROW,
            f"{len(gains)} models on {threads} thread(s): the geometric mean is {mean:.2f} "
            f"(at least {LEAST_MEAN}), and the least {min(gains):.2f} (at least {LEAST_ROW})",
        )
    memory = max(row.our_memory / row.their_memory for row in rows)
    passed &= verdict(memory <= 1, f"peak memory is at most {memory:.2f} of the peer's")
    build = max(row.build_seconds for row in rows)
    passed &= verdict(build < LONGEST_BUILD, f"the longest build takes {build:.1f} s")
    error = float(np.max([row.error for row in rows]))
    return passed & verdict(error <= LARGEST_ERROR, f"the largest error is {error:.1e}")


def judge_int8(folder: Path, threads: int, turns: int) -> bool:
    path, inputs = cpu_models.export("resnet50", folder)
    peers = {
        weights: their_run(cpu_models.quantized_by_peer(path, inputs, weights), inputs, threads)
        for weights in ("int8", "uint8")
    }
    coded = our_run(cpu_models.quantized_engine(path, inputs, threads), inputs)
    exact = our_run(burnish.build(path, device="cpu", threads=threads, progress=False), inputs)
    ours, *times, plain = median_milliseconds([coded, *peers.values(), exact], turns)
    our_error = error_of(coded, exact)
    passed = True
    for (weights, run), theirs in zip(peers.items(), times, strict=True):
        their_error = error_of(run, exact)
        passed &= verdict(
            ours < min(theirs, plain) and our_error <= their_error,
            f"resnet50 in INT8 on {threads} thread(s): {theirs / ours:.2f} times the peer's with "
            f"{weights} weights and {plain / ours:.2f} times our FP32; the error is "
            f"{our_error:.1e}, and the peer's {their_error:.1e}",
        )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, *OTHERS, "int8"]
    parser.add_argument("names", nargs="*", default=[*MODELS, "int8"], help=", ".join(known))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="thread counts")
    parser.add_argument("--turns", type=int, default=8, help="how often each side is timed")
    parser.add_argument("--models", type=Path, help="keep the exports here, and reuse them")
    args = parser.parse_args()
    if min(args.turns, *args.threads) < 1:
        parser.error("--threads and --turns take numbers from 1 up")
    names = matching(parser, args.names, known)
    print(
        f"| Model | Threads | ONNX Runtime {onnxruntime.__version__} (ms) | Burnish (ms) "
        "| Speed-up | Of FMA peak | Error | Its memory (MiB) | Ours (MiB) "
        "| Build (s) |\n| --- |" + " ---: |" * 9
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.models or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows = []
        for name in (each for each in names if each != "int8"):
            for threads in args.threads:
                rows.append(measure(name, folder, threads, args.turns))
                print(rows[-1], flush=True)
        results = [judge(rows)] if rows else []
        if "int8" in names:
            results += [judge_int8(folder, threads, args.turns) for threads in args.threads]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
