"""Calibrates a module of any kind, in two compilations.

The first is given a `Recorder` as its calibration. Its engines are not quantized, and show their
inputs to calibrators. The second is given what that has `Recorded`.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish import _core
from burnish._calibration import PERCENTILE, QUANTIZATIONS, Calibration, add_sample
from burnish._engine import Engine
from burnish._errors import InputError
from burnish._records import LiftedLayer
from burnish._torch.launcher import Launcher
from burnish._torch.signature import Signature
from burnish._torch.split import Segment

_log = logging.getLogger("burnish")


def identity_of(segment: Segment, constants: Mapping[str, torch.Tensor]) -> Hashable:
    """The same in both compilations. Blocks with the same code differ in their weights."""
    largest = max(constants.values(), key=torch.Tensor.numel, default=torch.zeros(0))
    while largest.ndim > 1 and largest.numel():
        largest = largest[0]
    return segment.graph.code, str(largest.flatten()[:64].tolist())


class _RecordingLauncher(Launcher):
    has_shortcut = False

    def __init__(
        self, engine: Engine, segment: Segment, calibrator: _core.Calibrator, names: dict[int, str]
    ) -> None:
        super().__init__(engine, list(segment.inputs))
        self.calibrator, self.samples, self._names = calibrator, 0, names
        self._states = set(segment.in_place.values())

    def launch(self, *tensors: torch.Tensor) -> list[Any]:
        # The rows of a cache that nothing has written yet may hold anything.
        named = list(zip(self.inputs, tensors, strict=True))
        sample = {name: x.nan_to_num() if name in self._states else x for name, x in named}
        try:
            add_sample(self.calibrator, sample, self.samples)
        except InputError as error:
            message = str(error)
            for name, x in named:
                message = message.replace(f'"{name}"', f'"{self._names.get(id(x), name)}"')
            raise InputError(message) from None
        self.samples += 1
        return super().launch(*tensors)


@dataclass(frozen=True)
class Recorded:
    """`layers` has, for each kind of quantization, the nodes that it would change."""

    ranges: Mapping[Hashable, Calibration]
    layers: Mapping[str, Sequence[str]]
    overflows: Sequence[LiftedLayer]

    def ranges_for(self, identity: Hashable, nodes: Collection[str]) -> Calibration | None:
        """An engine that no sample reached, as one for a batch of 1, goes by its nodes' names."""
        if identity in self.ranges:
            return self.ranges[identity]
        known = (item for ranges in self.ranges.values() for item in ranges.items())
        widest = Calibration(sorted(known, key=lambda item: item[1].scale))
        if any(name.partition("~")[0] in nodes for name in widest):
            return widest
        _log.info("no sample reached the engine of %s, so it is not quantized", list(nodes)[:1])
        return None


class Recorder:
    def __init__(self, watches_overflow: bool = False) -> None:
        self._watches_overflow = watches_overflow
        self._launchers: dict[Hashable, _RecordingLauncher] = {}
        self._names: dict[int, str] = {}

    def name_inputs(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Lets an error about the next call use the caller's names for its tensors."""
        if not callable(module):  # An ExportedProgram.
            return
        signature, leaves = Signature.of(module, args, kwargs, torch.is_tensor)
        self._names.clear()
        self._names.update(zip(map(id, leaves), signature.leaf_names, strict=True))

    def launcher(
        self,
        identity: Hashable,
        engine: Engine,
        segment: Segment,
        network: _core.Network,
        options: _core.BuildOptions,
    ) -> Launcher:
        calibrator = _core.Calibrator(network, options, self._watches_overflow)
        if not self._watches_overflow and not any(map(calibrator.layers, QUANTIZATIONS)):
            return Launcher(engine, list(segment.inputs))
        self._launchers[identity] = _RecordingLauncher(engine, segment, calibrator, self._names)
        return self._launchers[identity]

    def finish(self, method: str = "mse") -> Recorded:
        fed = {key: each.calibrator for key, each in self._launchers.items() if each.samples}
        if self._launchers and not fed:
            inputs = ", ".join(f'"{name}"' for name in self._names.values()) or "the inputs"
            raise InputError(
                f"the calibration data is empty: it has no sample 0; give one with {inputs}"
            )
        watched = fed.values() if self._watches_overflow else ()
        return Recorded(
            {key: Calibration._of(each.ranges(method, PERCENTILE)) for key, each in fed.items()},
            {
                kind: list(
                    dict.fromkeys(name for each in fed.values() for name in each.layers(kind))
                )
                for kind in QUANTIZATIONS
            },
            [LiftedLayer(*row) for each in watched for row in each.overflows()],
        )
