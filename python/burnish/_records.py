"""The plain values that an engine reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]


class ShapeRange(NamedTuple):
    """An engine is right for every shape from `min` to `max`, and tuned at `opt`."""

    min: Shape
    opt: Shape
    max: Shape


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. `shape` has -1 where the size varies, and `axes` has each as text.

    `overwrites` names the input that holds an in-place output.
    """

    name: str
    dtype: str
    shape: Shape
    axes: tuple[str, ...]
    overwrites: str | None = None


@dataclass(frozen=True)
class LayerInfo:
    """One step of a run, with the model's nodes that it computes as `sources`."""

    kind: str
    tactic: str
    dtype: str
    sources: tuple[str, ...]
    tuned_microseconds: float
    name: str


class LiftedLayer(NamedTuple):
    """A node that is not quantized, and is computed in `precision`."""

    name: str
    precision: str = "model"
    reason: str = ""


class TensorRange(NamedTuple):
    """What samples showed of one tensor. INT8 clips magnitudes above 127 times the `scale`.

    `channels` has the largest magnitude of each, if they are to be smoothed, and `means` the mean.
    """

    scale: float
    low: float | None = None
    high: float | None = None
    channels: Sequence[float] = ()
    means: Sequence[float] = ()


@dataclass(frozen=True)
class PluginInfo:
    """A plugin, and some or all of its operators."""

    name: str
    version: int
    operators: tuple[str, ...]


@dataclass(frozen=True)
class BuildStats:
    """The work that building or loading took. `weight_bytes` includes `borrowed_bytes`."""

    tactics_timed: int
    kernels_compiled: int
    weight_bytes: int
    seconds: float
    borrowed_bytes: int


@dataclass(frozen=True)
class Distribution:
    """Milliseconds."""

    min: float
    mean: float
    median: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class BenchmarkResult:
    """`throughput` is in runs per second. `latency` is compute plus the two transfers.

    `warnings` says if the result is unstable, or bound by enqueue or by transfers.
    """

    iterations: int
    throughput: float
    shapes: dict[str, Shape]
    latency: Distribution
    enqueue: Distribution
    host_to_device: Distribution
    compute: Distribution
    device_to_host: Distribution
    warnings: tuple[str, ...]
