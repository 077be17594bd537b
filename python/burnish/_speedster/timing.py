"""Times whole calls as a caller sees them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_WARM_UP_SECONDS = 0.2
_SECONDS = 0.5
_MOST_RUNS = 100
_PATIENCE_SECONDS = 5.0

Call = Callable[[], object]


def _runs(prepare: Callable[[], Call], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    began = time.perf_counter()
    while len(times) < _MOST_RUNS:
        call = prepare()
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end - began > (seconds if len(times) >= least else _PATIENCE_SECONDS):
            break
    return times


def median_seconds(prepare: Callable[[], Call]) -> float:
    """`prepare` gives each run fresh inputs, and a call that waits for its device."""
    _runs(
        prepare, _WARM_UP_SECONDS, least=4
    )  # An engine captures a CUDA graph once a call repeats.
    return statistics.median(_runs(prepare, _SECONDS, least=7))
