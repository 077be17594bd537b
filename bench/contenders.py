"""Makes Burnish and its peer ready to be timed on one workload, each in a process of its own."""

from __future__ import annotations

import dataclasses
import faulthandler
import fcntl
import logging
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import burnish
import peers
import workloads

Figures = dict[str, Any]
Report = Callable[[Figures], None]
Measure = Callable[[], Figures]


class CardLock:
    """Entered, it keeps every other process off the card. It is re-entrant.

    A process that dies frees it, and one that holds it for too long is ended, so that a crash or a
    hung kernel costs one row only.
    """

    def __init__(self, path: Path, longest_hold: float) -> None:
        self._descriptor = os.open(path, os.O_CREAT | os.O_RDWR)
        self._longest_hold = longest_hold
        self._depth = 0

    def __enter__(self) -> None:
        if self._depth == 0:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            faulthandler.dump_traceback_later(self._longest_hold, exit=True)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For work that uses the card and measures nothing."""
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def median_ms(call: peers.Call, device: str) -> float:
    if device != "cpu":
        return peers.median_ms(call)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times)[1]


def prepare_peer(name: str, args: Namespace, lock: CardLock, report: Report) -> Measure:
    if args.device == "cpu":
        model, inputs = workloads.load(name, "cpu", torch.float32)
        return lambda: {"peer_ms": median_ms(lambda: model(*inputs), "cpu")}

    peers.configure(max(4, (os.cpu_count() or 1) // len(args.names)), lock)
    with lock.shared():
        model, inputs = peers.load_channels_last(name)
        torch.cuda.synchronize()
    with lock:  # cuDNN times its algorithms in the first call.
        model(*inputs)
        torch.cuda.synchronize()
    start = time.perf_counter()
    compiled = torch.compile(model)
    compiled(*inputs)
    report({"peer_compile_s": time.perf_counter() - start})

    def call() -> object:
        return compiled(*inputs)

    def measure() -> Figures:
        call()
        return {"peer_ms": median_ms(peers.as_cuda_graph(call), args.device)}

    return measure


def export(
    name: str, device: str, path: Path, lock: CardLock
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Writes the FP32 model. Returns its inputs and PyTorch's output, on the host."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    with lock.shared():
        model, inputs = workloads.load(name, device, torch.float32)
        expected = model(*inputs).cpu()
        named = {f"input{index}": value.cpu() for index, value in enumerate(inputs)}
        model.cpu()
        torch.cuda.empty_cache()
    torch.onnx.export(
        model,
        tuple(named.values()),
        path,
        input_names=list(named),
        output_names=["output"],
        dynamo=True,
        verbose=False,
    )
    return named, expected


def keep_log(path: Path) -> None:
    handler = logging.FileHandler(path, "w")
    handler.setFormatter(logging.Formatter("%(relativeCreated)8d ms  %(message)s"))
    log = logging.getLogger("burnish")
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)


def build_and_load(
    model: Path, halves: list[str], args: Namespace, report: Report
) -> burnish.Engine:
    start = time.perf_counter()
    built = burnish.build(
        model,
        device=args.device,
        precision="fp16",
        io_formats=dict.fromkeys(halves, "float16"),
        optimization_level=args.optimization_level,
        disabled_libraries=args.disable_library,
        progress=False,
    )
    report({"build_s": time.perf_counter() - start, "tactics_timed": built.stats.tactics_timed})
    report({"layers": [dataclasses.asdict(layer) for layer in built.layers()]})
    built.save(model.with_suffix(".engine"))
    del built

    start = time.perf_counter()
    engine = burnish.load(model.with_suffix(".engine"), device=args.device, progress=False)
    report(
        {
            "load_s": time.perf_counter() - start,
            "timed_at_load": engine.stats.tactics_timed,
            "compiled_at_load": engine.stats.kernels_compiled,
        }
    )
    return engine


def prepare_ours(name: str, args: Namespace, lock: CardLock, report: Report) -> Measure:
    model = args.scratch / f"{name}.onnx"
    inputs, expected = export(name, args.device, model, lock)
    inputs = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    halves = [key for key, x in inputs.items() if x.is_floating_point()]
    if args.log_dir:
        keep_log(args.log_dir / f"{name}.log")

    with lock:
        context = build_and_load(model, [*halves, "output"], args, report).create_context()
        output = torch.empty(expected.shape, dtype=torch.float16, device=args.device)
        for key, value in (*inputs.items(), ("output", output)):
            context.bind(key, value.to(args.device))

        def measure() -> Figures:
            milliseconds = median_ms(context.enqueue, args.device)
            # The run that is checked takes the same path as those that were timed.
            output.fill_(float("nan"))
            context.enqueue()
            difference = output.cpu().double() - expected.double()
            error = float(difference.norm() / expected.double().norm())
            return {"ours_ms": milliseconds, "error": error}

        report(measure())
    return measure
