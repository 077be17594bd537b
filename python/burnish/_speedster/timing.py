"""Times whole calls as a caller sees them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_WARM_UP_SECONDS = 0.2
_SECONDS = 0.5
_MOST_RUNS = 100
_PATIENCE_SECONDS = 5.0


def _runs(call: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    spent = 0.0
    while len(times) < _MOST_RUNS and spent < (
        seconds if len(times) >= least else _PATIENCE_SECONDS
    ):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return times


def median_seconds(call: Callable[[], object]) -> float:
    """`call` must wait for its device. An engine takes three calls to settle on a CUDA graph."""
    _runs(call, _WARM_UP_SECONDS, least=4)
    return statistics.median(_runs(call, _SECONDS, least=7))
