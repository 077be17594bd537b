"""What a compilation did, and what it left in PyTorch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

_MOST_MODULES_LISTED = 4


@dataclass(frozen=True)
class Leftover:
    """An operator that stays in PyTorch. `module` is its module's path, and "" for the root."""

    operator: str
    module: str
    reason: str


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def describe(left: tuple[Leftover, ...]) -> str:
    """A line for each operator and reason."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for leftover in left:
        groups[leftover.operator, leftover.reason].append(leftover.module)
    lines = []
    for (operator, reason), modules in groups.items():
        places = [f'"{path}"' if path else "the top module" for path in dict.fromkeys(modules)]
        listed = ", ".join(places[:_MOST_MODULES_LISTED])
        if len(places) > _MOST_MODULES_LISTED:
            listed += f" and {len(places) - _MOST_MODULES_LISTED} more"
        times = f" ({len(modules)} times)" if len(modules) > 1 else ""
        lines.append(f"  {operator}{times} in {listed}: {reason}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """`converted` operators run in `engines` engines, and those in `left` run in PyTorch."""

    engines: int = 0
    converted: int = 0
    left: tuple[Leftover, ...] = ()
    notes: tuple[str, ...] = ()
    capture_seconds: float = 0.0
    build_seconds: float = 0.0

    def __str__(self) -> str:
        lines = [
            f"{counted(self.converted, 'operator')} in {counted(self.engines, 'engine')}, "
            f"{len(self.left) or 'none'} left in PyTorch "
            f"(capture {self.capture_seconds:.1f} s, build {self.build_seconds:.1f} s)",
            describe(self.left),
            *(f"  note: {note}" for note in self.notes),
        ]
        return "\n".join(filter(None, lines))

    def __add__(self, other: Report) -> Report:
        return Report(
            self.engines + other.engines,
            self.converted + other.converted,
            self.left + other.left,
            tuple(dict.fromkeys(self.notes + other.notes)),
            self.capture_seconds + other.capture_seconds,
            self.build_seconds + other.build_seconds,
        )

    @staticmethod
    def merged(parts: Mapping[str, Report]) -> Report:
        """One report for several modules, given by their paths."""
        whole = Report()
        for path, part in parts.items():
            left = tuple(replace(item, module=joined(path, item.module)) for item in part.left)
            whole += replace(part, left=left)
        return whole

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Report:
        left = tuple(Leftover(**item) for item in data["left"])
        return Report(**{**data, "left": left, "notes": tuple(data["notes"])})
