"""Makes sure of size 1 on a varying axis, for which Python code often has a path of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from burnish._torch.checked_indices import CheckedIndices
from burnish._torch.inputs import Example, resized
from burnish._torch.originals import evaluating
from burnish._torch.sizes import Guard, encode, evaluate, holds, symbols_in
from burnish._torch.trace import CaptureError, Subject, Trace, trace
from burnish._torch.trees import flatten

# The cases are sets of axes, so there can be very many. One that is not reached is refused.
_MOST_CASES = 256
_MOST_RUNS = 12
_MOST_SPECIAL_TRACES = 3


@dataclass
class _Allowance:
    runs: int = _MOST_RUNS
    traces: int = _MOST_SPECIAL_TRACES


def traces_of(subject: Subject, examples: Sequence[Example], device: torch.device) -> list[Trace]:
    """The general trace, then one for each case of size 1 in which it is wrong.

    A case is in doubt if it breaks an assumption of the trace, or if the module squeezes that
    axis. The module and the graph are then both run on it.
    """
    return _traces(subject, examples, device, _Allowance())


def _cases(general: Trace) -> Iterator[set[str]]:
    """Sets of symbols that may be 1 together: the smallest first, and the first input's first."""
    sizes, profile = general.sizes, general.sizes.profiles[0]
    doubted = general.squeezed.union(*(symbols_in(guard.condition) for guard in sizes.guards))
    symbols = [s for s in sizes.symbols if s in doubted and profile[s].min <= 1 <= profile[s].max]
    sets = (
        set(each) for n in range(len(symbols)) for each in itertools.combinations(symbols, n + 1)
    )
    return itertools.islice(sets, max(_MOST_CASES, len(symbols)))


def _traces(
    subject: Subject, examples: Sequence[Example], device: torch.device, allowance: _Allowance
) -> list[Trace]:
    with evaluating(subject.owner):
        general = trace(subject, examples, device)
    sizes, traced = general.sizes, _traced_values(general)
    guards, special, excluded = list(sizes.guards), [], list[set[str]]()
    for ones in _cases(general):
        if any(case <= ones for case in excluded):
            continue
        values = traced | dict.fromkeys(ones, 1)
        broken = [i for i, old in enumerate(sizes.guards) if not holds(old.condition, values)]
        if not broken and not ones & general.squeezed:
            continue
        if not allowance.runs and len(ones) > 1:
            break  # The guards now pass just those cases whose every part has been run.
        case = ["And", *(["Equality", symbol, 1] for symbol in sorted(ones))]
        verdict = None
        if allowance.runs:
            allowance.runs -= 1
            narrow = _narrowed(examples, general, values, ones)
            verdict = _agrees(subject, general, narrow, device)
        if verdict:
            for i in broken:
                if _is_about_one(sizes.guards[i], traced, ones):
                    guards[i] = Guard(["Or", guards[i].condition, case], guards[i].text)
            if all(holds(guard.condition, values) for guard in guards):
                continue
        excluded.append(ones)
        guards.append(Guard(["Not", case], " or ".join(f"{s} != 1" for s in sorted(ones))))
        if verdict is not None and allowance.traces:
            allowance.traces -= 1
            # If this fails, the guard that was just added refuses such a call.
            with contextlib.suppress(CaptureError):
                special += _traces(subject, narrow, device, allowance)
    return [replace(general, sizes=replace(sizes, guards=guards)), *special]


def _is_about_one(guard: Guard, traced: Mapping[str, int], ones: set[str]) -> bool:
    """One run vouches for a condition only if no other size has a say in it."""
    return symbols_in(guard.condition) <= ones or holds(
        guard.condition, {**traced, **dict.fromkeys(ones, 2)}
    )


def _traced_values(general: Trace) -> dict[str, int]:
    nodes = {node.name: node for node in general.graph.graph.find_nodes(op="placeholder")}
    shapes = [
        tuple(
            size if isinstance(size, int) else size.node.hint
            for size in nodes[name].meta["val"].shape
        )
        for name in general.inputs
    ]
    return general.sizes.solve(shapes)


def _narrowed(
    examples: Sequence[Example], general: Trace, values: Mapping[str, int], ones: set[str]
) -> list[Example]:
    result = []
    shapes = general.sizes.shapes_at(values)
    for example, sizes, shape in zip(examples, general.sizes.axes, shapes, strict=True):
        axes = {i: axis for i, axis in example.axes.items() if symbols_in(sizes[i]) - ones}
        result.append(replace(example, tensor=resized(example.tensor, shape), axes=axes))
    return result


class _AsRecorded(fx.Interpreter):
    """An engine gives each value the shape that the trace recorded, so PyTorch must too."""

    def __init__(self, graph: fx.GraphModule, values: Mapping[str, int]) -> None:
        super().__init__(graph)
        self._values = values

    def run_node(self, n: fx.Node) -> Any:
        result, recorded = super().run_node(n), n.meta.get("val")
        if isinstance(result, torch.Tensor) and isinstance(recorded, torch.Tensor):
            sizes = [encode(size) for size in recorded.shape]
            if len(sizes) != result.dim() or any(
                symbols_in(size) <= self._values.keys() and evaluate(size, self._values) != actual
                for size, actual in zip(sizes, result.shape, strict=True)
            ):
                raise RuntimeError(f"{n.name} has another shape")
        return result


def _agrees(
    subject: Subject, general: Trace, examples: Sequence[Example], device: torch.device
) -> bool | None:
    """Whether the graph computes what the module does. None if the module itself fails."""
    inputs = [example.tensor.to(device, copy=True) for example in examples]
    before = dict(zip(general.inputs, inputs, strict=True)) | dict(general.weights)
    after = before | {name: before[name].clone() for name in general.mutated}
    state = {before[name].data_ptr(): after[name] for name in general.mutated}
    with evaluating(subject.owner), CheckedIndices():
        for module in subject.owner.modules():
            for held in (vars(module), module._buffers, module._parameters):
                for name, value in held.items():
                    if isinstance(value, torch.Tensor) and value.data_ptr() in state:
                        held[name] = state[value.data_ptr()]  # type: ignore[assignment]
        try:
            result = subject.call(examples, [after[name] for name in general.inputs])
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        try:
            nodes = general.graph.graph.find_nodes(op="placeholder")
            values = general.sizes.solve([tuple(tensor.shape) for tensor in inputs])
            leaves = _AsRecorded(general.graph, values).run(*(before[n.name] for n in nodes))
        except (RuntimeError, IndexError):
            return False
    count = len(general.mutated)
    got = (list(leaves[:count]), general.output.build(iter(leaves[count:])))
    return _same(got, ([after[name] for name in general.mutated], result))


def _same(got: Any, wanted: Any) -> bool:
    ours: list[torch.Tensor] = []
    theirs: list[torch.Tensor] = []
    structure = flatten(wanted, theirs)
    if not structure.matches(got):
        return False
    structure.collect(got, "", ours)
    return all(map(_close, ours, theirs))


def _close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if not wanted.is_floating_point() or wanted.numel() == 0:
        return torch.equal(got, wanted)
    # The two run nearly the same kernels, so they differ by a few roundings at most.
    tolerance = max(1e-5, 4 * torch.finfo(wanted.dtype).eps)
    got, wanted = got.double(), wanted.double()
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
