"""An engine as a stage of a Ray Data pipeline."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray.data

from burnish._errors import InputError
from burnish._frameworks import numpy_dtype
from burnish._records import TensorInfo
from burnish._serve.batching import Arrays, Batcher
from burnish._serve.cluster import place
from burnish._serve.source import Source, positive


def _as_input(value: Any, info: TensorInfo) -> np.ndarray[Any, Any]:
    """One row as a batch of one. Columns made from Python's numbers have 64 bits."""
    given, dtype = np.asarray(value)[None], numpy_dtype(info.dtype)
    if given.dtype == dtype:
        return given
    if given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            array = given.astype(dtype)
        may_round = given.dtype.kind == "f" and dtype.kind not in "biu"
        if np.all(np.isfinite(array) == np.isfinite(given) if may_round else array == given):
            return array
    raise InputError(
        f'the column "{info.name}" is {given.dtype}, and has a value that does not fit {dtype}'
    )


def _as_column(rows: list[np.ndarray[Any, Any]]) -> np.ndarray[Any, Any]:
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))


class Stage:
    def __init__(self, source: Source, max_batch: int, pad: Mapping[str, float]) -> None:
        engine = source.open()
        self._inputs, self._outputs = engine.inputs, engine.outputs
        self._batcher = Batcher(engine, max_batch, pad)

    def __call__(self, columns: Arrays) -> Arrays:
        if missing := [info.name for info in self._inputs if info.name not in columns]:
            raise InputError(f"the dataset has no columns {missing}; it has {list(columns)}")
        requests = [
            self._batcher.admit({i.name: _as_input(columns[i.name][row], i) for i in self._inputs})
            for row in range(len(next(iter(columns.values()))))
        ]
        waiting = list(requests)
        while waiting:
            self._batcher.run(self._batcher.take(waiting))
        results: dict[str, list[np.ndarray[Any, Any]]] = {info.name: [] for info in self._outputs}
        for request in requests:
            if not isinstance(request.answer, dict):
                raise request.answer or AssertionError
            for info in self._outputs:
                array = request.answer[info.name]
                # A size that depends on data, as the number of boxes does, is no batch axis.
                has_batch_axis = request.output_shapes[info.name][:1] == (1,)
                results[info.name].append(array[0] if has_batch_axis else array)
        return columns | {name: _as_column(rows) for name, rows in results.items()}


def infer(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    *,
    replicas: int = 1,
    device: str = "auto",
    threads: int | None = None,
    gpu_share: float | None = None,
    max_batch: int = 32,
    pad: Mapping[str, float] | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    **options: Any,
) -> ray.data.Dataset:
    """Adds a column for each output of the model, computed from the columns named as its inputs.

    A row is one sample, without the batch axis. The arguments are those of `application`.
    """
    source, resources = place(model, replicas, device, threads, gpu_share, plugins, options)
    return dataset.map_batches(
        Stage,
        fn_constructor_args=(source, max_batch, dict(pad or {})),
        compute=ray.data.ActorPoolStrategy(size=replicas),
        batch_size=4 * positive("max_batch", max_batch),
        batch_format="numpy",
        **resources,
    )
