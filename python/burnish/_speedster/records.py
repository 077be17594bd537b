"""Remembers how each result came about. An original may be one, so nothing is set on them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from burnish._errors import InputError
from burnish._speedster.axes import Axes
from burnish._speedster.report import OptimizationReport
from burnish._speedster.samples import Sample


@dataclass(frozen=True)
class Record:
    """Saving traces a module that came back unoptimized, with the `example` and `axes`."""

    report: OptimizationReport
    example: Sample | None = None
    axes: Axes | None = None


_RECORDS: dict[int, Record] = {}


def remember(result: object, record: Record) -> None:
    if id(result) not in _RECORDS:
        weakref.finalize(result, _RECORDS.pop, id(result), None)
    _RECORDS[id(result)] = record


def recall(result: object) -> Record | None:
    return _RECORDS.get(id(result))


def optimization_report(model: Any) -> OptimizationReport:
    """What `optimize_model` measured, for a model that it or `load_model` returned."""
    record = recall(model)
    if record is None:
        raise InputError(f"this {type(model).__name__} did not come from optimize_model")
    return record.report
