"""What a search measured, as data and as the printed tables."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish._records import LiftedLayer

BURNISH = "Burnish"


@dataclass(frozen=True)
class Candidate:
    """The original, or one engine that `optimize_model` considered.

    `status` is "passed", "rejected" by the metric, "failed" to build or run, or "skipped". All
    but the first come with a `reason`. `latency` is in seconds per batch.
    """

    backend: str
    technique: str
    status: str
    reason: str = ""
    latency: float | None = None
    metric_drop: float | None = None
    weight_bytes: int | None = None
    build_seconds: float | None = None
    lifted_layers: tuple[LiftedLayer, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """The search for one network. `chosen` is the `original` or one of the `candidates`."""

    name: str
    original: Candidate
    chosen: Candidate
    candidates: tuple[Candidate, ...]
    batch_size: int
    checked_samples: int
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        return (self.original.latency or math.nan) / (self.chosen.latency or math.nan)


@dataclass(frozen=True)
class OptimizationReport:
    """What `optimize_model` printed. A pipeline has several `networks`, and a model has one."""

    device: str
    metric: str
    threshold: float
    networks: tuple[Comparison, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        sections = [_section(network, self) for network in self.networks]
        return "\n\n".join(filter(None, [*sections, _notes(self.notes)]))


def as_json(report: OptimizationReport) -> dict[str, Any]:
    return dataclasses.asdict(report)


def from_json(data: dict[str, Any]) -> OptimizationReport:
    def candidate(row: dict[str, Any]) -> Candidate:
        lifted = tuple(LiftedLayer(*layer) for layer in row.get("lifted_layers", ()))
        return Candidate(**{**row, "lifted_layers": lifted})

    def comparison(entry: dict[str, Any]) -> Comparison:
        parts = {
            "original": candidate(entry["original"]),
            "chosen": candidate(entry["chosen"]),
            "candidates": tuple(map(candidate, entry["candidates"])),
            "notes": tuple(entry["notes"]),
        }
        return Comparison(**{**entry, **parts})

    parts = {"networks": tuple(map(comparison, data["networks"])), "notes": tuple(data["notes"])}
    return OptimizationReport(**{**data, **parts})


def speedster_latencies(report: OptimizationReport) -> list[dict[str, Any]]:
    """The "optimizations" list of Speedster's file, in which a failure has a latency of -1."""
    return [
        {
            "compiler": row.backend,
            "technique": "original" if row is network.original else row.technique,
            "latency": row.latency if row.status == "passed" else -1,
            "network": network.name,
        }
        for network in report.networks
        for row in (network.original, *network.candidates)
        if row.status != "skipped"
    ]


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    unit, name = next(
        pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "")) if size >= pair[0]
    )
    return f"{size / unit:.2f} {name}" if unit else f"{size:.0f} bytes"


def _time_text(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f} ms"


def _drop_text(drop: float | None) -> str:
    return "" if drop is None else f"{drop:.3g}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The last column may hold a long reason, so nothing lines up after it."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    widths.append(len(rows[0][-1]))
    indent = "\n" + " " * (sum(widths[:-1]) + 2 * len(widths))
    return "\n".join(
        "  " + "  ".join(map(str.ljust, row, widths)).rstrip().replace("\n", indent)
        for row in (rows[0], ["-" * width for width in widths], *rows[1:])
    )


def _before_and_after(network: Comparison) -> str:
    both = before, after = network.original, network.chosen
    gain = f"{network.speedup:.2f}x"
    rates = [f"{network.batch_size / (row.latency or math.nan):.2f} data/s" for row in both]
    growth = ""
    if before.weight_bytes and after.weight_bytes is not None:
        growth = f"{after.weight_bytes / before.weight_bytes - 1:+z.0%}"
    return _table(
        [
            ("Metric", "Original Model", "Optimized Model", "Improvement"),
            ("backend", before.backend, after.backend, ""),
            ("latency", *(f"{_time_text(row.latency)}/batch" for row in both), gain),
            ("throughput", *rates, gain),
            ("model size", *(size_text(row.weight_bytes) for row in both), growth),
            ("metric drop", "", _drop_text(after.metric_drop or 0.0), ""),
            ("techniques", before.technique, after.technique, ""),
        ]
    )


def _candidates(network: Comparison) -> str:
    rows = [("Candidate", "Latency", "Metric drop", "Build", "Outcome")]
    for row in network.candidates:
        outcome = "chosen" if row == network.chosen else row.status
        rows.append(
            (
                row.technique,
                _time_text(row.latency),
                _drop_text(row.metric_drop),
                "" if row.build_seconds is None else f"{row.build_seconds:.1f} s",
                f"{outcome}: {row.reason}" if row.reason else outcome,
            )
        )
    return _table(rows)


def _lifted(network: Comparison) -> str:
    rows = [
        (
            row.technique,
            layer.name,
            "its own type" if layer.precision == "model" else layer.precision,
            layer.reason,
        )
        for row in network.candidates
        if row.status == "passed"
        for layer in row.lifted_layers
    ]
    return _table([("Candidate", "Lifted layer", "To", "Reason"), *rows]) if rows else ""


def _notes(notes: Sequence[str]) -> str:
    return "\n".join(f"Note: {note}" for note in notes)


def _section(network: Comparison, report: OptimizationReport) -> str:
    count = network.checked_samples
    title = (
        f"{network.name} on {report.device}: {report.metric} on {count} "
        f"sample{'s' * (count != 1)}, with metric_drop_ths={report.threshold:g}"
    )
    parts = [
        title,
        _before_and_after(network),
        _candidates(network),
        _lifted(network),
        _notes(network.notes),
    ]
    return "\n\n".join(filter(None, parts))
