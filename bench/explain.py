"""Holds `burnish trtexec`, `profile`, `diff` and `compare` to their targets, on whole models.

It runs the installed command on ONNX exports, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import workloads
from installed import COMMAND
from names import matching
from verdicts import verdict

TRTEXEC_LINE = (
    "--onnx=resnet.onnx --best --workspace=5000 --saveEngine=resnet.trt --inputIOFormats=fp32:chw "
    "--outputIOFormats=fp32:chw --noDataTransfers --dumpProfile --separateProfileRun"
)
# A line of the tuner's log: the layer's first node, a tactic and its time.
TIMED = re.compile(r'^\w+ "(.*)" \(.*\): (\S+): ([\d.]+) us$', re.MULTILINE)


class Bench:
    def __init__(self, folder: Path, tries: int) -> None:
        self.folder, self.tries = folder, tries

    def call(self, line: str, *more: str, program: Path = COMMAND) -> Any:
        result = subprocess.run(
            [program, *line.split(), *more], cwd=self.folder, capture_output=True, text=True
        )
        if result.returncode > 1:
            sys.exit(f"{line}: {result.stderr[-2000:]}")
        return result

    def json(self, line: str) -> Any:
        return json.loads(self.call(f"{line} --json").stdout)

    def export(self, workload: str, name: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, inputs = workloads.load(workload, device, torch.float32)
        with torch.no_grad():
            torch.onnx.export(model, inputs, self.folder / name, dynamo=False)
        del model, inputs
        torch.cuda.empty_cache()


def trtexec(bench: Bench) -> bool:
    bench.export("r2plus1d-b4", "resnet.onnx")
    link = bench.folder / "trtexec"
    link.unlink(missing_ok=True)
    link.symlink_to(COMMAND)
    log = bench.call(TRTEXEC_LINE, program=link).stdout
    (bench.folder / "trtexec.log").write_text(log)
    print(*re.findall(r"\S+ takes .* ms|Engine built.*|Chosen precision.*", log), sep="\n")
    diff = bench.json("diff trtexec.log resnet.trt")
    paired = sum(layer["status"] == "kept" for layer in diff["layers"])
    return verdict(
        "&&&& PASSED" in log and paired == len(diff["after"]["layers"]) == len(diff["layers"]),
        f"trtexec's line on R(2+1)D-18: {diff['before_ms']:.3f} ms; diff pairs {paired} of "
        f"{len(diff['layers'])} layers with its engine, at {diff['change_percent']:+.1f}%",
    )


def layer_sum(bench: Bench, engine: str) -> tuple[float, str]:
    profile = bench.json(f"profile {engine} --no-transfers --html {engine}.html")
    whole, layers = profile["compute"]["median_ms"], profile["layers_ms"]
    count = len(profile["layers"])
    return layers / whole, f"{count} layers sum to {layers:.4f} ms, and a run takes {whole:.4f}"


def small_batch(bench: Bench) -> bool:
    bench.export("resnet50-b1", "b1.onnx")
    bench.call("build b1.onnx -o b1.engine --precision fp16")
    ratio, text = layer_sum(bench, "b1.engine")
    print(f"resnet50-b1: {text} ({ratio:.3f})")
    bench.call("build b1.onnx -o shared.engine --precision fp16 --tune-streams 4")
    rates = {}
    for tuned, engine in ((1, "b1.engine"), (4, "shared.engine")):
        for streams in (1, 4):
            rate = bench.json(f"bench {engine} --no-transfers --streams {streams}")["throughput"]
            rates[tuned, streams] = rate
            print(f"resnet50-b1, tuned for {tuned} and run on {streams}: {rate:.0f} runs/s")
    gain = rates[4, 4] / rates[1, 1]
    return verdict(
        gain >= 2,
        f"resnet50-b1 on four streams: {gain:.2f} times one stream, each with the engine tuned for "
        f"it (at least 2); {rates[1, 4] / rates[1, 1]:.2f} times with one stream's engine",
    )


def slowdowns(bench: Bench) -> bool:
    bench.export("resnet50-b128", "b128.onnx")
    log = bench.call("build b128.onnx -o b128.engine --precision fp16 -v").stderr
    ratio, text = layer_sum(bench, "b128.engine")
    passed = verdict(abs(ratio - 1) <= 0.15, f"resnet50-b128: {text} ({ratio:.3f}; within 15%)")

    diffs = [bench.json("diff b128.engine b128.engine --seconds 1") for _ in range(bench.tries)]
    changes = [diff["change_percent"] for diff in diffs]
    passed &= verdict(
        not any(diff["is_slowdown"] for diff in diffs),
        f"an engine against itself, {len(diffs)} times: {min(changes):+.2f}% to "
        f"{max(changes):+.2f}%, with noise of at most "
        f"{max(diff['noise_percent'] for diff in diffs):.2f}%",
    )

    times: dict[str, dict[str, float]] = {}
    for node, tactic, microseconds in TIMED.findall(log):
        times.setdefault(node, {})[tactic] = float(microseconds)
    node = max(times, key=lambda each: max(times[each].values()) - min(times[each].values()))
    tactic = max(times[node], key=times[node].__getitem__)
    replay = "build b128.onnx --reuse b128.engine --no-retune -o"
    bench.call(f"{replay} slow.engine", f"--layer-tactic={node}={tactic}")
    diff = bench.json("diff b128.engine slow.engine --html diff.html")
    first = diff["layers"][0]
    passed &= verdict(
        diff["is_slowdown"] and node in first["name"] and first["after_tactic"] == tactic,
        f"{node} forced to {tactic}: {diff['change_percent']:+.1f}%; first is {first['name']} "
        f"({first['change_ms']:+.3f} ms), and the next {diff['layers'][1]['change_ms']:+.3f} ms",
    )

    timed = bench.json(f"{replay} again.engine")["tactics_timed"]
    files = [(bench.folder / name).read_bytes() for name in ("b128.engine", "again.engine")]
    passed &= verdict(files[0] == files[1] and timed == 0, "a replayed build is byte-identical")
    bench.call("build b128.onnx --reuse b128.engine -o retuned.engine")
    diff = bench.json("diff b128.engine retuned.engine")
    changed = sum(layer["before_tactic"] != layer["after_tactic"] for layer in diff["layers"])
    text = f"a retuned build: {diff['change_percent']:+.1f}%, with {changed} tactics changed"
    return passed & verdict(not diff["is_slowdown"], text)


def every_tensor(bench: Bench) -> bool:
    bench.export("vit-b16-b1", "m.onnx")
    result = bench.json(
        "compare m.onnx --onnxrt --workspace-limit 8G --save-engine=m.engine --atol 1e-3 "
        "--rtol 1e-3 --all-tensors --fail-fast --val-range [0,1]"
    )
    tensors = result["tensors"]
    inside = sum(tensor["source"] == "inside" for tensor in tensors)
    return verdict(
        result["passed"] and not result["notes"],
        f"ViT-B/16 against ONNX Runtime: {len(tensors)} tensors, {inside} of them inside fused "
        f"layers; the largest error is {max(tensor['max_absolute'] for tensor in tensors):.2g}",
    )


CHECKS: dict[str, Callable[[Bench], bool]] = {
    "slowdowns": slowdowns,
    "small-batch": small_batch,
    "trtexec": trtexec,
    "every-tensor": every_tensor,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help=", ".join(CHECKS))
    parser.add_argument("--tries", type=int, default=20, help="of an engine against itself")
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, args.tries)
        results = [CHECKS[name](bench) for name in matching(parser, args.names, CHECKS)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
