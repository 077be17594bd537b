"""Turns the scoreboard's figures into its table and its verdicts."""

from __future__ import annotations

import statistics
from typing import Any

from verdicts import verdict
from workloads import QUANTIZED, TARGETS

TOLERANCE = 5e-3
LEAST_RATIO = 1.0
LEAST_MEANS = {"ours": 1.4, "limited": 1.05}
MOST_CALL_EXTRA_US = 25
SIDES = (*LEAST_MEANS, "quantized")
# With random weights this only catches a wrong engine. The tests judge trained models' accuracy.
QUANTIZED_TOLERANCE = 0.15
LEAST_QUANTIZED_GAIN = 1.25

COLUMNS = [
    ("Floor (ms)", "floor_ms", ".3f"),
    ("Peer (ms)", "peer_ms", ".3f"),
    ("Burnish (ms)", "ours_ms", ".3f"),
    ("Speed-up", "ours_ratio", ".2f"),
    ("Target", "target", ".1f"),
    ("Error", "ours_error", ".1e"),
    ("A plain call adds (µs)", "call_extra_us", ".0f"),
    ("Limited (ms)", "limited_ms", ".3f"),
    ("Limited speed-up", "limited_ratio", ".2f"),
    ("Limited error", "limited_error", ".1e"),
    ("Quantized (ms)", "quantized_ms", ".3f"),
    ("Quantized speed-up", "quantized_ratio", ".2f"),
    ("Over our FP16", "quantized_gain", ".2f"),
    ("Samples/s", "quantized_rate", ",.0f"),
    ("Quantized error", "quantized_error", ".1e"),
    ("Capture (s)", "ours_capture_s", ".0f"),
    ("Build (s)", "ours_build_s", ".0f"),
]

Row = dict[str, Any]


def problems(row: Row) -> list[str]:
    found = [f"{key}: {reason}" for key, reason in row.items() if key.endswith("_failure")]
    for side in SIDES:
        limit = QUANTIZED_TOLERANCE if side == "quantized" else TOLERANCE
        if not (error := row.get(f"{side}_error", 0)) <= limit:
            found.append(f"{side}_error is {error:.1e}, and the limit is {limit:g}")
    return found


def add_ratios(rows: dict[str, Row]) -> dict[str, float]:
    """Returns each side's geometric mean over the scoreboard's rows, if all of those count."""
    for row in rows.values():
        if "quantized_ms" in row and "ours_ms" in row and not problems(row):
            row["quantized_gain"] = row["ours_ms"] / row["quantized_ms"]
            row["quantized_rate"] = 1e3 * row["batch"] / row["quantized_ms"]
    means = {}
    for side in SIDES:
        for row in rows.values():
            if "peer_ms" in row and f"{side}_ms" in row and not problems(row):
                row[f"{side}_ratio"] = row["peer_ms"] / row[f"{side}_ms"]
        ratios = [rows.get(name, {}).get(f"{side}_ratio") for name in TARGETS]
        if side in LEAST_MEANS and None not in ratios:
            means[side] = statistics.geometric_mean(ratios)
    return means


def markdown(rows: dict[str, Row], means: dict[str, float]) -> str:
    shown = {name: {**rows[name], "target": TARGETS[name]} for name in rows if name in TARGETS}
    if means:
        shown["Geometric mean"] = {f"{side}_ratio": mean for side, mean in means.items()}
        shown["Geometric mean"]["target"] = LEAST_MEANS["ours"]
    shown |= {name: row for name, row in rows.items() if name not in TARGETS}
    columns = [column for column in COLUMNS if any(column[1] in row for row in shown.values())]
    table = [["Workload", *(title for title, _, _ in columns)], ["---", *["---:"] * len(columns)]]
    for name, row in shown.items():
        table.append(
            [name, *(format(row[key], how) if key in row else "" for _, key, how in columns)]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def judge(rows: dict[str, Row], means: dict[str, float]) -> bool:
    """Gives a verdict on each target that was measured. A row's own target is only an aim."""

    def column(key: str) -> list[tuple[float, str]]:
        return [(row[key], name) for name, row in rows.items() if key in row]

    faults = [f"{name}: {text}" for name, row in rows.items() for text in problems(row)]
    passed = [verdict(not faults, "; ".join(faults) or "every error is within its limit")]
    for side, mean in means.items():
        least = LEAST_MEANS[side]
        passed.append(
            verdict(mean >= least, f"mean speed-up, {side}: {mean:.3f} (at least {least})")
        )
    if ratios := column("ours_ratio"):
        ratio, name = min(ratios)
        text = f"least speed-up: {ratio:.3f} on {name} (at least {LEAST_RATIO})"
        passed.append(verdict(ratio >= LEAST_RATIO, text))
    if extras := column("call_extra_us"):
        extra, name = max(extras)
        text = (
            f"most that a plain call adds: {extra:.1f} µs on {name} (at most {MOST_CALL_EXTRA_US})"
        )
        passed.append(verdict(extra <= MOST_CALL_EXTRA_US, text))
    for key, over in (("quantized_ratio", "the peer"), ("quantized_gain", "our FP16")):
        for ratio, name in column(key):
            if name in QUANTIZED:
                least = QUANTIZED[name] if key == "quantized_ratio" else LEAST_QUANTIZED_GAIN
                text = f"{name}, quantized, over {over}: {ratio:.2f} (at least {least})"
                passed.append(verdict(ratio >= least, text))
    for ratio, name in ratios:
        if ratio < TARGETS.get(name, 0):
            print(f"     {name} is short of its own target: {ratio:.2f} against {TARGETS[name]}")
    return all(passed)


def layer_table(title: str, layers: list[Row]) -> str:
    """Layers with the same tactic and time share a line, under the first one's name."""
    groups: dict[tuple[str, str, float], list[Row]] = {}
    for layer in layers:
        key = (layer["kind"], layer["tactic"], round(layer["tuned_microseconds"], 2))
        groups.setdefault(key, []).append(layer)
    total = sum(layer["tuned_microseconds"] for layer in layers)
    lines = [f"{title}: {len(layers)} layers, {total:.0f} us as tuned"]
    for (kind, tactic, microseconds), same in groups.items():
        sources = " ".join(same[0]["sources"]).replace("node_", "")[:48]
        lines.append(f"{len(same):3} x {microseconds:6.1f} us {kind} {tactic} [{sources}]")
    return "\n".join(lines)
