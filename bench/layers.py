"""Times every tactic on single layers, ours beside the libraries', as the tuner does.

All the layers are built as one engine, so their kernels compile side by side. Each reads from and
writes to the engine's own memory, as it would inside a model. A tactic whose result is wrong is
shown as rejected, and the script then exits with 1.
"""

from __future__ import annotations

import argparse
import logging
import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

import burnish


@dataclass(frozen=True)
class Layer:
    """A convolution over `shape`, or without a `window` a product with rows of `shape`."""

    shape: tuple[int, ...]
    columns: int
    window: tuple[int, ...] = ()
    step: int = 1
    activation: str = ""
    residual: bool = False

    @property
    def result(self) -> tuple[int, ...]:
        return (self.shape[0], self.columns, *(-(-size // self.step) for size in self.shape[2:]))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.result) * self.shape[1] * math.prod(self.window)


LAYERS = {
    "square": Layer((4096, 4096), 4096),
    "bert64-qkv": Layer((8192, 768), 2304),
    "bert64-out": Layer((8192, 768), 768, residual=True),
    "bert64-up": Layer((8192, 768), 3072, activation="Gelu"),
    "bert64-down": Layer((8192, 3072), 768, residual=True),
    "vit64-down": Layer((12608, 3072), 768, residual=True),
    "bert1-up": Layer((128, 768), 3072, activation="Gelu"),
    "resnet128-3x3-56": Layer((128, 64, 56, 56), 64, (3, 3), activation="Relu"),
    "resnet128-3x3-14": Layer((128, 256, 14, 14), 256, (3, 3), activation="Relu"),
    "resnet128-3x3-halve": Layer((128, 128, 56, 56), 128, (3, 3), 2, "Relu"),
    "resnet128-1x1-56": Layer((128, 64, 56, 56), 256, (1, 1), 1, "Relu", True),
    "resnet128-1x1-14": Layer((128, 256, 14, 14), 1024, (1, 1), 1, "Relu", True),
    "video-space": Layer((4, 64, 35, 112, 112), 144, (1, 3, 3), activation="Relu"),
    "video-time": Layer((4, 144, 35, 112, 112), 64, (3, 1, 1), 1, "Relu", True),
    "unet-3x3-64": Layer((2, 320, 64, 64), 320, (3, 3), residual=True),
    "unet-3x3-16": Layer((2, 1280, 16, 16), 1280, (3, 3), residual=True),
    "unet-up": Layer((8192, 320), 2560),
    "pythia-up": Layer((20, 5120), 20480, activation="Gelu"),
    "pythia-down": Layer((20, 20480), 5120, residual=True),
}


def add_layer(network: burnish.Network, name: str, layer: Layer) -> None:
    def fresh(suffix: str, shape: tuple[int, ...]) -> burnish.Value:
        """The result of a thin layer of the same kind, which lies as it would in a model."""
        given = network.add_input(name + suffix, "float16", (shape[0], 8, *shape[2:]))
        thin = np.ones((shape[1], 8, *[1] * len(layer.window)), np.float16)
        if layer.window:
            return network.add_node("Conv", [given, thin], name="source")
        return network.add_node("Gemm", [given, thin], name="source", transB=1)

    x = fresh("", layer.shape)
    # Of two layers that are added, the later takes the sum.
    residual = fresh("-residual", layer.result) if layer.residual else None
    weights = np.full((layer.columns, layer.shape[1], *layer.window), 0.01, np.float16)
    bias = np.linspace(-1, 1, layer.columns, dtype=np.float16)
    if layer.window:
        pads, steps = [size // 2 for size in layer.window] * 2, [layer.step] * len(layer.window)
        y = network.add_node("Conv", [x, weights, bias], name=name, pads=pads, strides=steps)
    else:
        y = network.add_node("Gemm", [x, weights, bias], name=name, transB=1)
    if residual is not None:
        y = network.add_node("Add", [y, residual])
    if layer.activation:
        y = network.add_node(layer.activation, [y])
    network.add_output(name + "-result", network.add_node("ReduceMax", [y, np.array([1])]))


class Outcomes(logging.Handler):
    """Collects what the tuner logs of each product's tactics."""

    def __init__(self) -> None:
        super().__init__()
        self.by_layer: dict[str, dict[str, str]] = defaultdict(dict)

    def emit(self, record: logging.LogRecord) -> None:
        found = re.match(r'(?:conv|matmul) "(.+?)" \(.+?\): (\S+): (.+)', record.getMessage(), re.S)
        if found and found[1] in LAYERS:
            self.by_layer[found[1]].setdefault(found[2], found[3])


def report(name: str, outcomes: dict[str, str], shown: int) -> bool:
    timed = sorted(
        (float(outcome.split()[0]), tactic, rank)
        for rank, (tactic, outcome) in enumerate(outcomes.items())
        if outcome.endswith(" us")
    )
    print(f"{name}: {LAYERS[name].flops / timed[0][0] / 1e6:.0f} TFLOP/s" if timed else name)
    families = set()
    for place, (microseconds, tactic, rank) in enumerate(timed):
        family = tactic.partition(":")[0]
        if place < shown or family not in families:
            print(f"  {microseconds:8.1f} us  {tactic[:24]:24} candidate {rank}")
        families.add(family)
    for tactic, outcome in outcomes.items():
        if not outcome.endswith(" us"):
            print(f"  {tactic[:24]}: {outcome[:400]}")
    return not any(outcome.startswith("rejected") for outcome in outcomes.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LAYERS), metavar="LAYER")
    parser.add_argument("--optimization-level", type=int, default=4)
    parser.add_argument("--show", type=int, default=4, help="tactics to list for each layer")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    network = burnish.Network(21)
    for name in args.names:
        add_layer(network, name, LAYERS[name])
    outcomes = Outcomes()
    logging.getLogger("burnish").addHandler(outcomes)
    logging.getLogger("burnish").setLevel(logging.DEBUG)
    engine = burnish.build(
        network, device=args.device, optimization_level=args.optimization_level, progress=False
    )
    passed = [report(name, found, args.show) for name, found in outcomes.by_layer.items()]
    print(engine.stats)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
