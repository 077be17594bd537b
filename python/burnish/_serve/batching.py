"""Runs requests together where that gives each the answer that it would get alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish._engine import Engine
from burnish._errors import DeviceError, Error, InputError, OutOfMemoryError
from burnish._frameworks import numpy_dtype
from burnish._records import Shape
from burnish._serve.source import positive

Arrays = dict[str, np.ndarray[Any, Any]]

_logger = logging.getLogger("burnish")
# How many batches of each kind are compared with runs of their requests alone.
_CHECKS = 3


@dataclass(eq=False)
class Request:
    """Inputs that the engine accepts, and in time their answer."""

    inputs: Arrays
    output_shapes: dict[str, Shape]
    rows: int
    # Requests of one key can be stacked. With None it runs alone.
    key: Hashable | None
    answer: Arrays | Error | None = None
    batch_rows: int = 0

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.inputs.values())


def _joined_shapes(batch: Sequence[Request]) -> dict[str, Shape]:
    rows = sum(request.rows for request in batch)
    return {
        name: (rows, *map(max, zip(*(each.inputs[name].shape[1:] for each in batch), strict=True)))
        for name in batch[0].inputs
    }


def _grown(shapes: Mapping[str, Shape], request: Request) -> dict[str, Shape]:
    return {
        name: (shape[0] + request.rows, *map(max, shape[1:], request.inputs[name].shape[1:]))
        for name, shape in shapes.items()
    }


def _corner(start: int, shape: Shape) -> tuple[slice, ...]:
    return (slice(start, start + shape[0]), *map(slice, shape[1:]))


def _is_close(actual: np.ndarray[Any, Any], wanted: np.ndarray[Any, Any], tolerance: float) -> bool:
    if actual.shape != wanted.shape or wanted.dtype.kind in "biu":
        return np.array_equal(actual, wanted)
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
        return False
    error = np.linalg.norm(actual[finite] - wanted[finite])
    return bool(error <= tolerance * np.linalg.norm(wanted[finite]))


def _pad_values(engine: Engine, pad: Mapping[str, float]) -> Arrays:
    inputs, values = {info.name: info for info in engine.inputs}, {}
    for name, value in pad.items():
        if name not in inputs:
            raise InputError(f'pad names "{name}", but the inputs are {", ".join(inputs)}')
        dtype = numpy_dtype(inputs[name].dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            values[name] = np.array(value).astype(dtype)
        if dtype.kind in "biu" and values[name] != value:
            raise InputError(f'the pad value {value} does not fit "{name}", which is {dtype}')
    return values


class Batcher:
    """Stacks requests along their first axis.

    Shapes cannot show that rows are independent or that a pad value is harmless. So the first
    batches are checked, and if an answer changes, padding or stacking ends for good.
    """

    def __init__(self, engine: Engine, max_batch: int, pad: Mapping[str, float]) -> None:
        self.engine = engine
        self.max_batch = positive("max_batch", max_batch)
        self._context = engine.create_context()
        self._inputs = [info.name for info in engine.inputs]
        self._outputs = [info.name for info in engine.outputs]
        self._states = {info.overwrites for info in engine.outputs}
        self._profiles = engine.profiles
        self._pad = _pad_values(engine, pad)
        ports = (*engine.inputs, *engine.outputs)
        self._stacks = bool(self._inputs) and all(info.shape[:1] == (-1,) for info in ports)
        self._checks_left = {False: _CHECKS, True: _CHECKS}  # By whether the batch is padded.
        # Padding is nearly free on a GPU that a batch does not fill.
        self._most_padded = 1.15 if engine.device == "cpu" else 2
        types = {layer.dtype for layer in engine.layers()}
        is_rough = engine.precision == "tf32" or engine.quantization is not None
        self._tolerance = 5e-2 if is_rough or types & {"float16", "bfloat16", "int8"} else 1e-3
        if not self._stacks and max_batch > 1:
            _logger.info("requests run one at a time: not every input and output has a batch axis")

    def admit(self, inputs: Arrays) -> Request:
        """Raises InputError unless the engine would take these inputs alone."""
        if inputs.keys() != set(self._inputs):
            raise InputError(f"the inputs are {list(inputs)}, but the model takes {self._inputs}")
        inputs = {
            name: inputs[name].copy() if name in self._states else inputs[name]
            for name in self._inputs
        }
        for name, array in inputs.items():
            self._context.bind(name, array)
        shapes = {name: self._context.output_shape(name) for name in self._outputs}
        every = [*(array.shape for array in inputs.values()), *shapes.values()]
        if not self._stacks or any(s[0] != every[0][0] or min(s) <= 0 for s in every):
            return Request(inputs, shapes, 1, None)
        key = tuple(array.shape[1:] for name, array in inputs.items() if name not in self._pad)
        return Request(inputs, shapes, every[0][0], key)

    def take(self, waiting: list[Request]) -> list[Request]:
        """Removes the oldest request, and those nearest in size that can run with it."""
        first = waiting.pop(0)
        batch = [first]
        if first.key is None or not self._stacks:
            return batch
        shapes, real = _joined_shapes(batch), first.elements
        others = [request for request in waiting if request.key == first.key]
        others.sort(key=lambda each: abs(each.elements / each.rows - first.elements / first.rows))
        for request in others:
            grown = _grown(shapes, request)
            padded = sum(map(math.prod, grown.values()))
            most = (self._most_padded if self._pad else 1) * (real + request.elements)
            if padded <= most and self._fits(grown):
                batch.append(request)
                waiting.remove(request)
                shapes, real = grown, real + request.elements
        return batch

    def _fits(self, shapes: Mapping[str, Shape]) -> bool:
        return shapes[self._inputs[0]][0] <= self.max_batch and any(
            all(
                low <= size <= high
                for name, shape in shapes.items()
                for low, size, high in zip(ranges[name].min, shape, ranges[name].max, strict=True)
            )
            for ranges in self._profiles
        )

    def run(self, batch: Sequence[Request]) -> None:
        """Gives each request its answer, or the error that it alone causes."""
        if len(batch) > 1:
            try:
                if self._run_together(batch):
                    return
            except (InputError, OutOfMemoryError, MemoryError) as error:
                _logger.info("a batch failed, so its requests run one at a time: %s", error)
        for request in batch:
            request.batch_rows = request.rows
            try:
                request.answer = self.engine.run(request.inputs)
            except MemoryError as error:
                request.answer = OutOfMemoryError(f"{error}; use smaller inputs")
            except Error as error:
                if isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError):
                    raise
                request.answer = error

    def _run_together(self, batch: Sequence[Request]) -> bool:
        starts = np.cumsum([0, *(request.rows for request in batch)]).tolist()
        joined = {}
        for name, shape in _joined_shapes(batch).items():
            joined[name] = np.full(shape, self._pad.get(name, 0), batch[0].inputs[name].dtype)
            for start, request in zip(starts, batch, strict=False):
                joined[name][_corner(start, request.inputs[name].shape)] = request.inputs[name]
        outputs = self.engine.run(joined)
        answers = [
            {name: outputs[name][_corner(start, s)] for name, s in request.output_shapes.items()}
            for start, request in zip(starts, batch, strict=False)
        ]
        if not self._passes_check(batch, answers, sum(array.size for array in joined.values())):
            return False
        for request, answer in zip(batch, answers, strict=True):
            request.answer, request.batch_rows = answer, starts[-1]
        return True

    def _passes_check(self, batch: Sequence[Request], answers: list[Arrays], elements: int) -> bool:
        is_padded = elements > sum(request.elements for request in batch)
        if not self._checks_left[is_padded]:
            return True
        shortest = min(range(len(batch)), key=lambda i: batch[i].elements / batch[i].rows)
        for i in {shortest, len(batch) - 1}:
            alone = self.engine.run({name: x.copy() for name, x in batch[i].inputs.items()})
            for name, wanted in alone.items():
                if not _is_close(answers[i][name], wanted, self._tolerance):
                    self._give_up(name, is_padded)
                    return False
        # Copies of one request can agree even where rows depend on each other.
        first, last = batch[0].inputs, batch[-1].inputs
        if is_padded or not all(np.array_equal(first[name], last[name]) for name in first):
            self._checks_left[is_padded] -= 1
        return True

    def _give_up(self, output: str, is_padded: bool) -> None:
        if is_padded:
            self._pad = {}
            advice = "only requests of equal shapes share a batch from now on; check the pad values"
        else:
            self._stacks = False
            advice = "requests run one at a time from now on"
        cause = "padding" if is_padded else "batching"
        _logger.warning('%s changes the output "%s", so %s', cause, output, advice)
