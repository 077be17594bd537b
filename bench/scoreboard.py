"""Times Burnish and torch.compile in FP16 in one run, and checks Burnish against the FP32 model.

Workloads compile side by side, while a lock keeps each tuner alone on the card. The
figures in the table are taken last, one at a time, with nothing else running. The table goes to
standard output, and each figure to standard error as it comes. It exits with 1 if a row failed.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

import contenders
import workloads

TOLERANCE = 5e-3
FINAL_SECONDS_PER_ROW = 5

Row = dict[str, Any]


def work(name: str, side: str, args: argparse.Namespace, pipe: Connection) -> None:
    """Sends figures as they come. None means ready for the final timing, and then finished."""
    os.setpgrp()  # So that the compiler's workers are ended with it.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    warnings.simplefilter("ignore")
    try:
        torch.set_grad_enabled(False)
        torch.set_num_threads(2)
        lock = contenders.CardLock(args.scratch / "lock", args.build_seconds)
        measure = contenders.prepare(name, side.split("+"), args, lock, pipe.send)
        pipe.send({"device": "cpu" if args.device == "cpu" else torch.cuda.get_device_name()})
        pipe.send(None)
        pipe.recv()
        with lock:
            pipe.send(measure())
        pipe.send(None)
        pipe.recv()  # Leaving now would free memory while the next one is being timed.
    except Exception as error:
        traceback.print_exc()
        pipe.send({f"{side}_failure": f"{type(error).__name__}: {error}"})


class Worker:
    """The process that runs one side of one row, or both if they must share the weights."""

    def __init__(self, name: str, side: str, args: argparse.Namespace, row: Row) -> None:
        self.name, self.side, self.args, self.row = name, side, args, row
        self.started = time.monotonic()
        self.alive = True
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=work, args=(name, side, args, far_end))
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
        self.row.update(figures)
        if "layers" in figures:
            if self.args.layers:
                print(layer_table(self.name, figures["layers"]), file=sys.stderr, flush=True)
        elif "device" not in figures:
            text = " ".join(
                f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
                for key, value in figures.items()
            )
            seconds = time.monotonic() - self.started
            print(f"[{seconds:3.0f} s] {self.name}: {text}", file=sys.stderr, flush=True)
        if f"{self.side}_failure" in figures:
            self.stop()

    def fail(self, reason: str) -> None:
        self.record({f"{self.side}_failure": reason})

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


def run_rows(args: argparse.Namespace) -> dict[str, Row]:
    rows: dict[str, Row] = {name: {} for name in args.names}

    def sides(name: str) -> list[str]:
        if args.no_peer:
            return ["ours"]
        return ["ours+peer"] if name in workloads.FILL_THE_CARD else ["ours", "peer"]

    deadline = time.monotonic() + args.seconds
    workers = [Worker(name, side, args, rows[name]) for name in rows for side in sides(name)]
    try:
        finish_phase(workers, deadline - FINAL_SECONDS_PER_ROW * len(rows))
        for worker in workers:
            if worker.alive:
                with suppress(OSError):  # finish_phase reports a process that has died.
                    worker.pipe.send("time")
                finish_phase([worker], max(deadline, time.monotonic() + FINAL_SECONDS_PER_ROW))
    finally:
        for worker in workers:
            worker.stop()
    return rows


def layer_table(name: str, layers: list[Row]) -> str:
    """Layers with the same tactic and time share a line, under the first one's name."""
    groups: dict[tuple[str, str, float], list[Row]] = {}
    for layer in layers:
        key = (layer["kind"], layer["tactic"], round(layer["tuned_microseconds"], 2))
        groups.setdefault(key, []).append(layer)
    total = sum(layer["tuned_microseconds"] for layer in layers)
    lines = [f"{name}: {len(layers)} layers, {total:.0f} us as tuned"]
    for (kind, tactic, microseconds), same in groups.items():
        sources = " ".join(same[0]["sources"]).replace("node_", "")[:48]
        lines.append(f"{len(same):3} x {microseconds:6.1f} us {kind} {tactic} [{sources}]")
    return "\n".join(lines)


def problems(row: Row) -> list[str]:
    found = [f"{key}: {reason}" for key, reason in row.items() if key.endswith("_failure")]
    if "error" in row and not row["error"] <= TOLERANCE:
        found.append(f"its error is {row['error']:.1e}, and the limit is {TOLERANCE:.0e}")
    return found


def add_ratios(rows: dict[str, Row]) -> float | None:
    """Returns the geometric mean, unless a row does not count."""
    for row in rows.values():
        if "peer_ms" in row and "ours_ms" in row and not problems(row):
            row["ratio"] = row["peer_ms"] / row["ours_ms"]
    if not all("ratio" in row for row in rows.values()):
        return None
    return statistics.geometric_mean(row["ratio"] for row in rows.values())


def markdown(rows: dict[str, Row], mean: float | None) -> str:
    columns = [
        ("Peer, ms", "peer_ms", ".3f"),
        ("Burnish, ms", "ours_ms", ".3f"),
        ("Peer ÷ Burnish", "ratio", ".2f"),
        ("Relative L2 error", "error", ".1e"),
        ("Plain call, ms", "call_ms", ".3f"),
        ("Capture, s", "capture_s", ".0f"),
        ("Build, s", "build_s", ".0f"),
    ]
    table = [["Workload", *(title for title, _, _ in columns)], ["---"] * (len(columns) + 1)]
    for name, row in rows.items():
        cells = (format(row[key], spec) if key in row else "-" for _, key, spec in columns)
        table.append([name, *cells])
    if mean is not None:
        table.append(["Geometric mean", "", "", f"{mean:.2f}", "", "", "", ""])
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    lines += [f"\n{name} failed: {text}" for name, row in rows.items() for text in problems(row)]
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=list(workloads.WORKLOADS),
        metavar="WORKLOAD",
        help="from workloads.py",
    )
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
    args.names = list(dict.fromkeys(args.names))
    return args


def main() -> int:
    args = parse_arguments()
    for folder in (args.log_dir, args.out and args.out.parent):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the workers on the way out.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        args.scratch = Path(scratch)
        rows = run_rows(args)
    mean = add_ratios(rows)
    print(markdown(rows, mean))
    result = {"geometric_mean": mean, "rows": rows}
    if args.out:
        args.out.write_text(json.dumps(result, indent=1) + "\n")
    else:
        for row in rows.values():
            row.pop("layers", None)
        print(f"\n{json.dumps(result)}")
    return 1 if any(problems(row) for row in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
