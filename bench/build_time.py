"""Checks that build time grows linearly: 20,000 nodes may take 15 times as long as 2,000.

Each build runs in a new process. A round times the small graph before and after the large one, so
that a machine whose speed drifts slows both alike. The round with the median ratio counts.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np
import onnx
from onnx.helper import make_node

import burnish

SMALL, LARGE = 2_000, 20_000
MOST_GROWTH = 15
WIDTH = 16

Block = Callable[[str, str], Iterator[onnx.NodeProto]]


def pointwise(x: str, y: str) -> Iterator[onnx.NodeProto]:
    yield make_node("Add", [x, f"{y}.bias"], [f"{y}.sum"])
    yield make_node("Tanh", [f"{y}.sum"], [y])


def residual(x: str, y: str) -> Iterator[onnx.NodeProto]:
    yield make_node("MatMul", [x, f"{y}.matrix"], [f"{y}.product"])
    yield make_node("Relu", [f"{y}.product"], [f"{y}.active"])
    yield make_node("Add", [f"{y}.active", x], [f"{y}.sum"])
    yield make_node("LayerNormalization", [f"{y}.sum", f"{y}.bias"], [y])


def movement(x: str, y: str) -> Iterator[onnx.NodeProto]:
    yield make_node("Shape", [x], [f"{y}.shape"])
    yield make_node("Transpose", [x], [f"{y}.turned"])
    yield make_node("Softmax", [f"{y}.turned"], [f"{y}.soft"], axis=0)
    yield make_node("Reshape", [f"{y}.soft", f"{y}.shape"], [y])


BLOCKS: dict[str, Block] = {block.__name__: block for block in (pointwise, residual, movement)}


def chain(block: Block, count: int) -> onnx.ModelProto:
    """`count` nodes, each block of which reads the one before."""
    nodes: list[onnx.NodeProto] = []
    last = "x"
    while len(nodes) < count:
        name = f"v{len(nodes)}"
        nodes += block(last, name)
        last = name
    random = np.random.default_rng(0)
    shapes = {"bias": (WIDTH,), "matrix": (WIDTH, WIDTH)}
    weights = [
        onnx.numpy_helper.from_array(random.standard_normal(shapes[kind], np.float32) / 4, name)
        for node in nodes
        for name in node.input
        if (kind := name.rpartition(".")[2]) in shapes
    ]
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("rows", WIDTH))
        for name in ("x", last)
    )
    graph = onnx.helper.make_graph(nodes, "chain", [x], [y], weights)
    return onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )


def build_seconds(model: bytes, device: str) -> float:
    start = time.perf_counter()
    engine = burnish.build(model, device=device, progress=False)
    seconds = time.perf_counter() - start
    engine.run({"x": np.ones((2, WIDTH), np.float32)})
    return seconds


def time_round(pool: Executor, small: bytes, large: bytes, device: str) -> tuple[float, float]:
    before, middle, after = pool.map(build_seconds, (small, large, small), 3 * [device])
    return (before + after) / 2, middle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    passed = True
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, block in BLOCKS.items():
            models = [chain(block, count).SerializeToString() for count in (SMALL, LARGE)]
            rounds = [time_round(pool, *models, args.device) for _ in range(args.rounds)]
            small, large = sorted(rounds, key=lambda pair: pair[1] / pair[0])[len(rounds) // 2]
            print(f"{name}: {small:.3f} s and {large:.3f} s, {large / small:.1f} times", flush=True)
            passed &= large <= MOST_GROWTH * small
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
