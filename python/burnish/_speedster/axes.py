"""Decides which input axes vary, from `dynamic_info` and from the samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish import _arguments as check
from burnish._errors import InputError
from burnish._speedster.samples import Samples

_FORM = '{"inputs": [{0: "batch"}, ...], "outputs": [...]}'


@dataclass(frozen=True)
class Axis:
    """A size that varies. `max` is None if it has no limit."""

    name: str
    min: int
    opt: int
    max: int | None


Axes = list[dict[int, Axis]]
"""For each input tensor in order, its varying axes by position."""


def _axis(what: str, entry: Any, sizes: Sequence[int]) -> Axis:
    fields = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(fields, Mapping) or not set(fields) <= {
        "name", "min_val", "opt_val", "max_val",
    }:  # fmt: skip
        raise InputError(
            f"{what} must be a name, or a dict of name, min_val, opt_val and max_val, not {entry!r}"
        )

    def size(key: str) -> int | None:
        value = fields.get(key)
        return None if value is None else check.count(f'{what}["{key}"]', value, bits=62)

    least, best, most = size("min_val"), size("opt_val"), size("max_val")
    axis = Axis(
        check.text(f'{what}["name"]', fields.get("name", what)),
        min(1, *sizes) if least is None else least,
        sizes[0] if best is None else best,
        most,
    )
    for source, value in [*(("a sample's size", size) for size in sizes), ("opt_val", axis.opt)]:
        if value < axis.min or (most is not None and value > most):
            raise InputError(
                f"{what}: {source} is {value}, outside min_val to max_val "
                f"({axis.min} to {'any' if most is None else most})"
            )
    return axis


def _entries(dynamic_info: object, names: Sequence[str]) -> Sequence[Any]:
    if dynamic_info is None:
        return []
    if not isinstance(dynamic_info, Mapping) or not set(dynamic_info) <= {"inputs", "outputs"}:
        raise InputError(f"dynamic_info must look like {_FORM}, not {dynamic_info!r}")
    entries = dynamic_info.get("inputs")
    if not isinstance(entries, list | tuple) or not all(
        entry is None or isinstance(entry, Mapping) for entry in entries
    ):
        raise InputError(f'dynamic_info["inputs"] must be a list with a dict per input: {_FORM}')
    if len(entries) > len(names):
        raise InputError(
            f'dynamic_info["inputs"] has {len(entries)} entries, but a sample has {len(names)} '
            f"tensors ({', '.join(names)})"
        )
    return entries


def resolve(dynamic_info: object, samples: Samples) -> Axes:
    """An axis whose size differs among the samples varies, even if `dynamic_info` omits it."""
    shapes = [sample.shapes for sample in (samples.example, *samples.held_out)]
    axes: Axes = [{} for _ in shapes[0]]
    for index, entries in enumerate(_entries(dynamic_info, list(samples.example.inputs))):
        rank = len(shapes[0][index])
        for key, entry in (entries or {}).items():
            what = f'dynamic_info["inputs"][{index}][{key!r}]'
            # JSON turns the keys into strings.
            position = int(key) if isinstance(key, str) and key.isdigit() else key
            if not isinstance(position, int) or not -rank <= position < rank:
                raise InputError(f"{what}: that input has {rank} axes, counted from 0")
            sizes = [shape[index][position] for shape in shapes]
            axes[index][position % rank] = _axis(what, entry, sizes)
    for index, varying in enumerate(axes):
        for position in range(len(shapes[0][index])):
            sizes = [shape[index][position] for shape in shapes]
            if position not in varying and len(set(sizes)) > 1:
                varying[position] = _axis("an axis", f"input{index}_axis{position}", sizes)
    return axes
