"""Finds the layers that a candidate has to leave in a higher precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish import _core
from burnish._calibration import NEED_RANGES
from burnish._records import LiftedLayer
from burnish._speedster.metrics import RELATIVE_ERROR, Metric, WrongResultError
from burnish._speedster.samples import ENOUGH_TO_CHECK, Sample, Samples

# Ranking needs only the order of the layers' errors.
_RANKING_SAMPLES = 4

# Builds with these further options, and gives the metric's mean over the samples.
Score = Callable[[Mapping[str, Any], Metric, Sequence[Sample]], float]
# Builds a tuned candidate with these further options, and gives its drop.
Attempt = Callable[[Mapping[str, Any]], float]


@dataclass(frozen=True)
class Measured:
    """What samples showed of a model. `layers` has those that each quantization would change."""

    calibration: Any
    layers: Mapping[str, Sequence[str]]
    overflows: Sequence[LiftedLayer]


def halves(samples: Samples) -> tuple[list[Sample], list[Sample]]:
    """Those to calibrate on, and those that stay held out. They take turns, in case of an order."""
    if len(samples.held_out) < ENOUGH_TO_CHECK:
        return [samples.example], samples.held_out
    return [samples.example, *samples.held_out[1::2]], samples.held_out[::2]


@dataclass(frozen=True)
class Guard:
    measured: Measured
    fitted: Sequence[Sample]
    held_out: Sequence[Sample]
    metric: Metric
    threshold: float

    def options(self, quantize: str, lifted: Sequence[LiftedLayer]) -> dict[str, Any]:
        calibration = self.measured.calibration if quantize in NEED_RANGES else None
        return {"quantize": quantize, "calibration": calibration, "lifted_layers": lifted}

    def search(
        self,
        quantize: str,
        precision: str,
        always: Sequence[LiftedLayer],
        score: Score,
        attempt: Attempt,
    ) -> None:
        """Attempts `always` and the fewest others that meet the limit, and more if that fails."""

        def scorer(metric: Metric, samples: Sequence[Sample]) -> Callable[[list[str]], float]:
            def of(names: list[str]) -> float:
                lifted = [*always, *(LiftedLayer(name, precision) for name in names)]
                try:
                    return score(self.options(quantize, lifted), metric, samples)
                except WrongResultError:
                    return math.inf

            return of

        taken = {layer.name for layer in always}

        def tuned_drop(found: Sequence[tuple[str, str, str]]) -> float:
            return attempt(self.options(quantize, [*always, *(LiftedLayer(*row) for row in found)]))

        _core.fewest_lifts(
            [name for name in self.measured.layers[quantize] if name not in taken],
            scorer(RELATIVE_ERROR, self.fitted[:_RANKING_SAMPLES]),
            scorer(self.metric, self.held_out),
            self.threshold,
            precision,
            tuned_drop,
        )
