"""What passes between `optimize_model` and the code for one kind of model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from burnish._speedster import samples
from burnish._speedster.axes import Axes
from burnish._speedster.report import Comparison
from burnish._speedster.samples import Sample, Samples
from burnish._speedster.settings import Settings


@dataclass(frozen=True)
class Request:
    input_data: Any
    tokenizer: Any
    tokenizer_args: object
    batch_size: int
    dynamic_info: object
    settings: Settings

    def samples(self, complete: Callable[[Sample], Sample] = lambda sample: sample) -> Samples:
        read = samples.read(self.input_data, self.tokenizer, self.tokenizer_args, self.batch_size)
        return samples.split(map(complete, read))


@dataclass(frozen=True)
class Outcome:
    """`example` and `axes` are set for a module that comes back unoptimized."""

    model: Any
    networks: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()
    example: Sample | None = None
    axes: Axes | None = None
