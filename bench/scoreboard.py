"""Times Burnish and torch.compile in FP16 in one run, and checks Burnish against the FP32 model.

Workloads compile side by side, while a lock keeps each tuner alone on the card. The times in the
table are taken last, with nothing else running, and the sides of a row take turns. The table goes
to standard output, and each figure to standard error as it comes. It exits with 1 if a row failed
or a target was missed.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict, deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

import contenders
import processes
import scorecard
import workloads
from card_lock import CardLock
from names import matching
from scorecard import Row

FINAL_SECONDS_PER_ROW = 4
ROUNDS = 3
PEER_MODULES = ["torch._dynamo", "torch._inductor.compile_fx"]
# The peer compiles these for longest, and mostly on one core, so all other work gives way to it.
SLOWEST_PEERS = {"sd14-unet-b2", "pythia-12b-t20"}


def work(name: str, sides: list[str], args: argparse.Namespace, pipe: Connection) -> None:
    """Sends figures as they come, and None whenever it waits to be told which side to time."""
    os.setpgrp()  # So that the compiler's workers are ended with it.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if name not in SLOWEST_PEERS or "peer" not in sides:
        os.nice(5)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    try:
        torch.set_grad_enabled(False)
        torch.set_num_threads(2)
        lock = CardLock(args.lock, args.build_seconds)
        measures = contenders.Contest(name, args, lock, pipe.send).prepare(sides)
        pipe.send({"device": "cpu" if args.device == "cpu" else torch.cuda.get_device_name()})
        while True:  # Leaving would free memory while another is being timed.
            pipe.send(None)
            side = pipe.recv()
            with lock:
                pipe.send({"samples": measures[side]()})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failure": f"{type(error).__name__}: {error}"})


class Worker:
    """The process that runs some sides of one row."""

    def __init__(
        self, context: Any, name: str, sides: list[str], args: argparse.Namespace, row: Row
    ) -> None:
        self.name, self.sides, self.args, self.row = name, sides, args, row
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.started = time.monotonic()
        self.alive = True
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=work, args=(name, sides, args, far_end))
        self.process.start()
        far_end.close()

    def receive(self) -> bool:
        """Takes one message, and says whether more are to come in this phase."""
        try:
            figures = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            self.fail(f"its process ended with status {self.process.exitcode}")
            return False
        if figures is not None:
            self.record(figures)
        return figures is not None and self.alive

    def record(self, figures: Row) -> None:
        if "failure" in figures:
            self.fail(figures["failure"])
        elif "samples" in figures:
            for key, values in figures["samples"].items():
                self.samples[key] += values
                self.row[key] = statistics.median(self.samples[key])
        else:
            self.row.update(figures)
            self.show(figures)

    def show(self, figures: Row) -> None:
        shown = []
        for key, value in figures.items():
            if key.endswith("_layers"):
                if self.args.layers:
                    table = scorecard.layer_table(f"{self.name} {key}", value)
                    print(table, file=sys.stderr, flush=True)
            elif key != "device":
                shown.append(f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}")
        if shown:
            seconds = time.monotonic() - self.started
            print(f"[{seconds:3.0f} s] {self.name}:", *shown, file=sys.stderr, flush=True)

    def fail(self, reason: str) -> None:
        self.record({f"{'+'.join(self.sides)}_failure": reason})
        self.stop()

    def stop(self) -> None:
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()


def finish_phase(workers: list[Worker], deadline: float) -> None:
    busy = {worker.pipe: worker for worker in workers}
    while busy and (ready := wait(list(busy), max(0.0, deadline - time.monotonic()))):
        for pipe in ready:
            if not busy[pipe].receive():
                del busy[pipe]
    for worker in busy.values():
        worker.fail("it ran out of time")


def time_row(workers: list[Worker], deadline: float) -> None:
    """Each round starts with another side, so that none always finds the card cool."""
    turns = deque((worker, side) for worker in workers for side in worker.sides)
    for _ in range(ROUNDS):
        for worker, side in turns:
            if worker.alive:
                with suppress(OSError):  # finish_phase reports a process that has died.
                    worker.pipe.send(side)
                finish_phase([worker], max(deadline, time.monotonic() + FINAL_SECONDS_PER_ROW))
        turns.rotate()
    for worker in workers:
        worker.show({key: worker.row[key] for key in worker.samples})


def sides_by_process(name: str, args: argparse.Namespace) -> list[list[str]]:
    ours = ["ours", *(side for side in ("limited", "quantized") if getattr(args, side))]
    if args.no_peer:
        return [ours]
    return [[*ours, "peer"]] if name in workloads.FILL_THE_CARD else [ours, ["peer"]]


def run_rows(args: argparse.Namespace) -> dict[str, Row]:
    rows: dict[str, Row] = {name: {} for name in args.names}
    deadline = time.monotonic() + args.seconds
    modules = ["burnish._torch.api", *map(workloads.library_of, rows)]
    context = processes.context_with(modules if args.no_peer else [*modules, *PEER_MODULES])
    workers: list[Worker] = []
    try:
        for name, row in rows.items():
            for sides in sides_by_process(name, args):
                workers.append(Worker(context, name, sides, args, row))
        finish_phase(workers, deadline - FINAL_SECONDS_PER_ROW * len(rows))
        for name in rows:
            time_row([worker for worker in workers if worker.name == name], deadline)
    finally:
        for worker in workers:
            worker.stop()
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="WORKLOAD",
        help=f"names or globs, from {', '.join(workloads.WORKLOADS)}; by default the first ten",
    )
    add("--limited", action="store_true", help=f"also time Burnish with {contenders.LIMITS}")
    add(
        "--quantized", action="store_true", help="also time it in INT8 or FP8, by default on 4 rows"
    )
    add("--cache-dir", type=Path, help="keep each workload's timing cache in this folder")
    add("--lock", type=Path, help="the file to lock, if other programs take turns on the card too")
    add("--no-peer", action="store_true", help="time Burnish only")
    add("--layers", action="store_true", help="print each layer's tactic and tuned time")
    add("--log-dir", type=Path, help="keep each build's debug log in this folder")
    add("--out", type=Path, help="write the JSON, with the layers, here instead of printing it")
    add("--optimization-level", type=int, default=3)
    add("--disable-library", action="append", default=[], metavar="NAME")
    add("--seconds", type=float, default=540, help="finish in this time, with the rows it has")
    add("--build-seconds", type=float, default=150, help="give up on a build after this long")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    args = parser.parse_args()
    usual = list(workloads.QUANTIZED if args.quantized else workloads.TARGETS)
    args.names = matching(parser, args.names or usual, workloads.WORKLOADS)
    return args


def main() -> int:
    args = parse_arguments()
    for folder in (args.log_dir, args.cache_dir, args.out and args.out.parent):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the workers on the way out.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        args.lock = args.lock or Path(scratch, "lock")
        rows = run_rows(args)
    means = scorecard.add_ratios(rows)
    print(scorecard.markdown(rows, means), end="\n\n")
    passed = scorecard.judge(rows, means)
    result = {"geometric_means": means, "rows": rows}
    if args.out:
        args.out.write_text(json.dumps(result, indent=1) + "\n")
    else:
        for row in rows.values():
            for side in scorecard.SIDES:
                row.pop(f"{side}_layers", None)
        print(f"\n{json.dumps(result)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
