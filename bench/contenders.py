"""Makes Burnish and its peer ready to be timed on one workload.

The sides are "ours", "peer", "limited", which is Burnish without Hopper's features, and
"quantized", which is Burnish in INT8 or FP8, calibrated on the workload's own inputs.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
import logging
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import burnish
import ceilings
import peers
import timing
import workloads
from card_lock import CardLock, TuningTurn

LIMITS = "capability=8.6,shared_kb=99"
TURN_SECONDS = 0.2

Figures = dict[str, Any]
Report = Callable[[Figures], None]
# Takes a turn on the card, and gives the samples of each figure.
Measure = Callable[[], dict[str, list[float]]]


class Widened(TorchDispatchMode):
    """Runs an FP16 model in FP32, with one weight widened at a time."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda x: x.float() if x.dtype == torch.float16 else x,
            (args, kwargs or {}),
        )
        return function(*args, **kwargs)


def floor_ms(model: torch.nn.Module, flops: int) -> float:
    """A run reads every weight in FP16, except those of the tables that it looks rows up in."""
    layers = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding)]
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    return 1e3 * ceilings.floor_seconds(flops, sum(2 * weight.numel() for weight in weights))


def keep_log(path: Path) -> None:
    handler = logging.FileHandler(path, "w")
    handler.setFormatter(logging.Formatter("%(relativeCreated)8d ms  %(message)s"))
    log = logging.getLogger("burnish")
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)


@dataclasses.dataclass
class Contest:
    """One workload, in one process."""

    name: str
    args: Namespace
    lock: CardLock
    report: Report

    def prepare(self, sides: list[str]) -> dict[str, Measure]:
        if "peer" in sides and self.args.device != "cpu":
            peers.configure(max(4, (os.cpu_count() or 1) // len(self.args.names)), self.lock)
        if sides == ["peer"]:
            with self._sharing_the_card():
                workload = peers.load_channels_last(self.name, self.args.device)
            return {"peer": self._peer(workload)}
        if self.args.log_dir:
            keep_log(self.args.log_dir / f"{self.name}.log")
        workload, expected = self._load()
        measures = {side: self._ours(side, workload, expected) for side in sides if side != "peer"}
        if "peer" in sides:
            return {**measures, "peer": self._peer(workload)}
        del workload
        gc.collect()
        torch.cuda.empty_cache()
        return measures

    @contextmanager
    def _sharing_the_card(self) -> Iterator[None]:
        with self.lock.shared():
            yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()

    def _load(self) -> tuple[workloads.Workload, torch.Tensor]:
        """The workload in FP16, and the FP32 model's output."""
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        is_large = self.name in workloads.FILL_THE_CARD
        with self._sharing_the_card():
            dtype = torch.float16 if is_large else torch.float32
            model, inputs = workloads.load(self.name, self.args.device, dtype)
            with FlopCounterMode(display=False) as count, Widened() if is_large else nullcontext():
                expected = model(*inputs).cpu()
            halves = tuple(x.half() if x.is_floating_point() else x for x in inputs)
            workloads.narrow(model)
            torch.cuda.empty_cache()
        self.report({"batch": len(inputs[0]), "floor_ms": floor_ms(model, count.get_total_flops())})
        return (model, halves), expected

    def _sample(self, *calls: timing.Call) -> list[list[float]]:
        return timing.sample(calls, timing.clock_for(self.args.device), TURN_SECONDS)

    def _replay(self, call: timing.Call) -> timing.Call:
        call()
        return call if self.args.device == "cpu" else timing.as_cuda_graph(call)

    def _peer(self, workload: workloads.Workload) -> Measure:
        model, inputs = workload
        if self.args.device != "cpu":
            with self.lock:  # cuDNN times its algorithms in the first call.
                model(*inputs)
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            start = time.perf_counter()
            model = torch.compile(model)
            model(*inputs)
            torch.cuda.empty_cache()
            self.report({"peer_compile_s": time.perf_counter() - start})
        with self._sharing_the_card():
            replay = self._replay(lambda: model(*inputs))
        return lambda: {"peer_ms": self._sample(replay)[0]}

    def _compile(self, side: str, workload: workloads.Workload) -> burnish.CompiledModule:
        limits = {"BURNISH_CUDA_LIMITS": LIMITS} if side == "limited" else {}
        quantized = {"quantize": workloads.quantization_of(self.name), "calibration": [workload[1]]}
        with mock.patch.dict(os.environ, limits), TuningTurn(self.lock) as turn:
            fast = burnish.compile(
                *workload,
                require_full_compilation=True,
                weights="borrow" if self.name in workloads.FILL_THE_CARD else "copy",
                optimization_level=self.args.optimization_level,
                disabled_libraries=self.args.disable_library,
                timing_cache=self.args.cache_dir and self.args.cache_dir / f"{self.name}.cache",
                progress=turn,
                **(quantized if side == "quantized" else {}),
            )
        (engine,) = fast.engines
        self.report(
            {
                f"{side}_capture_s": fast.report.capture_seconds,
                f"{side}_build_s": fast.report.build_seconds - turn.waited_seconds,
                f"{side}_tactics_timed": engine.stats.tactics_timed,
            }
        )
        self.report({f"{side}_layers": [dataclasses.asdict(layer) for layer in engine.layers()]})
        return fast

    def _ours(self, side: str, workload: workloads.Workload, expected: torch.Tensor) -> Measure:
        fast, inputs = self._compile(side, workload), workload[1]

        def keep_output() -> None:
            outputs[1:] = [fast(*inputs)]

        with self._sharing_the_card():
            copies = itertools.cycle([tuple(x.clone() for x in inputs) for _ in range(3)])
            outputs = [fast(*inputs)]
            # Replayed from the caller's graph, as the peer is. Both ways of running are checked.
            replay = self._replay(keep_output)
            replay()
            errors = [(y.cpu().double() - expected).norm() / expected.norm() for y in outputs]
        self.report({f"{side}_error": float(torch.stack(errors).max())})

        def measure() -> dict[str, list[float]]:
            if side != "ours":
                return {f"{side}_ms": self._sample(replay)[0]}
            replays, calls = self._sample(replay, lambda: fast(*next(copies)))
            extra = [1e3 * (call - gpu) for call, gpu in zip(calls, replays, strict=True)]
            return {"ours_ms": replays, "call_ms": calls, "call_extra_us": extra}

        return measure
