"""Makes Burnish and its peer ready to be timed on one workload."""

from __future__ import annotations

import dataclasses
import faulthandler
import fcntl
import gc
import itertools
import logging
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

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
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def median_ms(call: peers.Call, device: str, seconds: float = 0.5) -> float:
    if device != "cpu":
        return peers.median_ms(call, seconds)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times)[1]


def load(name: str, device: str, lock: CardLock) -> tuple[workloads.Workload, torch.Tensor]:
    """The workload in FP16, and the FP32 model's output."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    with lock.shared():
        if name in workloads.FILL_THE_CARD:
            model, inputs = workloads.load(name, device)
            with Widened():
                expected = model(*inputs).cpu()
        else:
            model, inputs = workloads.load(name, device, torch.float32)
            expected = model(*inputs).cpu()
        halves = tuple(x.half() if x.is_floating_point() else x for x in inputs)
        model.half()
        torch.cuda.empty_cache()
    return (model, halves), expected


class Widened(TorchDispatchMode):
    """Runs an FP16 model in FP32, with one weight widened at a time."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda x: x.float() if x.dtype == torch.float16 else x,
            (args, kwargs or {}),
        )
        return function(*args, **kwargs)


def prepare_peer(
    workload: workloads.Workload, args: Namespace, lock: CardLock, report: Report
) -> Measure:
    model, inputs = workload
    if args.device == "cpu":
        return lambda: {"peer_ms": median_ms(lambda: model(*inputs), "cpu")}

    peers.configure(max(4, (os.cpu_count() or 1) // len(args.names)), lock)
    with lock:  # cuDNN times its algorithms in the first call.
        model(*inputs)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    start = time.perf_counter()
    compiled = torch.compile(model)
    compiled(*inputs)
    torch.cuda.empty_cache()
    report({"peer_compile_s": time.perf_counter() - start})

    def call() -> object:
        return compiled(*inputs)

    def measure() -> Figures:
        call()
        return {"peer_ms": median_ms(peers.as_cuda_graph(call), args.device)}

    return measure


def keep_log(path: Path) -> None:
    handler = logging.FileHandler(path, "w")
    handler.setFormatter(logging.Formatter("%(relativeCreated)8d ms  %(message)s"))
    log = logging.getLogger("burnish")
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)


def compile_alone(
    name: str, workload: workloads.Workload, args: Namespace, lock: CardLock, report: Report
) -> burnish.CompiledModule:
    """Takes the card once the kernels are compiled, which is just before any is timed."""
    waits = []
    with ExitStack() as held:

        def take_card(phase: str, done: int, total: int) -> None:
            if phase == "compiling" and done == total and not waits:
                start = time.perf_counter()
                held.enter_context(lock)
                waits.append(time.perf_counter() - start)

        fast = burnish.compile(
            *workload,
            require_full_compilation=True,
            weights="borrow" if name in workloads.FILL_THE_CARD else "copy",
            optimization_level=args.optimization_level,
            disabled_libraries=args.disable_library,
            progress=take_card,
        )
    (engine,) = fast.engines
    report(
        {
            "capture_s": fast.report.capture_seconds,
            "build_s": fast.report.build_seconds - sum(waits),
            "tactics_timed": engine.stats.tactics_timed,
        }
    )
    report({"layers": [dataclasses.asdict(layer) for layer in engine.layers()]})
    return fast


def prepare_ours(
    fast: burnish.CompiledModule, inputs: tuple[torch.Tensor, ...], expected: torch.Tensor
) -> Measure:
    device = fast.device.type
    copies = itertools.cycle([tuple(x.clone() for x in inputs) for _ in range(3)])

    def measure() -> Figures:
        figures = {"call_ms": median_ms(lambda: fast(*next(copies)), device)}
        outputs = [fast(*inputs)]

        def call() -> None:
            outputs[1:] = [fast(*inputs)]

        # Replayed from the caller's graph, as the peer is. Both ways of running are checked.
        replay = call if device == "cpu" else peers.as_cuda_graph(call)
        figures["ours_ms"] = median_ms(replay, device)
        errors = [(y.cpu().double() - expected).norm() / expected.double().norm() for y in outputs]
        return {**figures, "error": float(torch.stack(errors).max())}

    return measure


def prepare(
    name: str, sides: list[str], args: Namespace, lock: CardLock, report: Report
) -> Measure:
    measures = []
    if "ours" in sides:
        if args.log_dir:
            keep_log(args.log_dir / f"{name}.log")
        workload, expected = load(name, args.device, lock)
        fast = compile_alone(name, workload, args, lock, report)
        with lock.shared():
            measures.append(prepare_ours(fast, workload[1], expected))
        if "peer" not in sides:
            del workload
            gc.collect()
            torch.cuda.empty_cache()
    else:
        with lock.shared():
            workload = peers.load_channels_last(name, args.device)
    if "peer" in sides:
        measures.append(prepare_peer(workload, args, lock, report))
    return lambda: {key: value for measure in measures for key, value in measure().items()}
