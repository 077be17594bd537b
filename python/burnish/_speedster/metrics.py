"""Scores how far an optimized model's result is from the original's."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish._errors import InputError
from burnish._speedster import tensors

_CHUNK = 1 << 22


class WrongResultError(Exception):
    """A result that no threshold lets pass."""


def _chunks(original: Any, optimized: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Pieces of both in FP32, where `optimized` lies, and the library that computes on them."""
    original, optimized = original.reshape(-1), optimized.reshape(-1)
    for start in range(0, len(original), _CHUNK):
        a, b = original[start : start + _CHUNK], optimized[start : start + _CHUNK]
        if tensors.is_torch(b):
            torch = sys.modules["torch"]
            wide = torch.promote_types(b.dtype, torch.float32)
            yield a.to(b.device, wide), b.to(wide), torch
        else:
            wide = np.complex64 if np.iscomplexobj(b) else np.float32
            yield a.astype(wide), b.astype(wide), np


def _relative_difference(original: Any, optimized: Any, label: Any) -> float:
    total = 0.0
    for a, b, library in _chunks(original, optimized):
        with np.errstate(invalid="ignore"):
            terms = abs(a - b) / (library.maximum(abs(a), abs(b)) + 1e-5)
        # An infinity that both have, as in masked scores, is no difference.
        total += float(library.where(a == b, 0.0, terms).sum())
    return total / max(math.prod(original.shape), 1)


def _relative_error(original: Any, optimized: Any, label: Any) -> float:
    error = norm = 0.0
    for a, b, library in _chunks(original, optimized):
        with np.errstate(invalid="ignore"):
            error += float((abs(library.where(a == b, 0.0, a - b)) ** 2).sum())
        norm += float((abs(library.where(library.isinf(a), 0.0, a)) ** 2).sum())
    return math.sqrt(error / norm) if norm else float(error > 0)


def _accuracy_drop(original: Any, optimized: Any, label: Any) -> float | None:
    """None for an output that has no class score for each label."""
    if label is None:
        raise InputError(
            'metric="accuracy" needs labels; pass ((input, ...), label) pairs, (text, label) '
            'pairs, or tokenizer outputs with "labels"'
        )
    answers = tensors.as_numpy(label).reshape(-1)
    if original.ndim == 0 or original.shape[-1] < 2:
        return None
    if answers.size not in (1, math.prod(original.shape[:-1])):
        return None
    counted = answers != -100  # The label that PyTorch's losses ignore.
    before, after = (
        np.mean((tensors.as_numpy(scores.argmax(-1)).reshape(-1) == answers), where=counted)
        if counted.any()
        else 0.0
        for scores in (original, optimized)
    )
    return float(before - after)


def _check_comparable(name: str, original: Any, optimized: Any) -> None:
    if optimized is None:
        raise WrongResultError(f"{name} is missing")
    if tuple(optimized.shape) != tuple(original.shape):
        raise WrongResultError(
            f"{name} has the shape {tuple(optimized.shape)}, not {tuple(original.shape)}"
        )
    for a, b, library in _chunks(original, optimized):
        if library.isnan(b).any():
            also = ", as the original's does" if library.isnan(a).any() else ""
            raise WrongResultError(f"{name} holds NaN{also}")
        if (library.isinf(b) & (a != b)).any():
            raise WrongResultError(f"{name} overflows to infinity")


@dataclass(frozen=True)
class Metric:
    """`of_output` scores one output tensor, and higher is worse."""

    name: str
    of_output: Callable[[Any, Any, Any], float | None]

    def of_sample(self, original: Any, optimized: Any, label: Any) -> float:
        """The worst output's score. A key-value cache is an output to the default metric only.

        A compiled model that cannot continue a sequence, such as a classifier, returns no cache.
        """
        cached = tensors.has_cache(optimized)
        before = tensors.named(original, "output", caches=cached)
        after = tensors.named(optimized, "output")
        for name, tensor in before.items():
            _check_comparable(name, tensor, after.get(name))
        scored = tensors.named(original, "output", caches=cached and self is NUMERIC_PRECISION)
        scores = [self.of_output(before[name], after[name], label) for name in scored]
        numbers = [score for score in scores if score is not None]
        if not numbers:
            shapes = {name: tuple(tensor.shape) for name, tensor in scored.items()}
            raise InputError(
                f'the metric "{self.name}" fits none of the model\'s output tensors, {shapes}'
                + (", as class scores for the labels" if self is ACCURACY else "")
            )
        if any(math.isnan(number) for number in numbers):
            raise WrongResultError("the metric is NaN")
        return max(numbers)


NUMERIC_PRECISION = Metric("numeric_precision", _relative_difference)
ACCURACY = Metric("accuracy", _accuracy_drop)
RELATIVE_ERROR = Metric("relative_error", _relative_error)


def _custom(function: Callable[[Any, Any, Any], Any]) -> Metric:
    name = getattr(function, "__name__", type(function).__name__)

    def of_output(original: Any, optimized: Any, label: Any) -> float:
        if tensors.is_torch(optimized):
            original = original.to(optimized.device)
            label = label.to(optimized.device) if tensors.is_torch(label) else label
        try:
            return float(function(original, optimized, label))
        except Exception as error:
            raise InputError(
                f'the metric "{name}" failed with {error!r}; it is called as f(original, '
                "optimized, label) for each output tensor, and must return a number"
            ) from error

    return Metric(name, of_output)


def resolve(metric: object) -> Metric:
    if callable(metric):
        return _custom(metric)
    for known in (NUMERIC_PRECISION, ACCURACY, RELATIVE_ERROR):
        if metric is None or metric == known.name:
            return known
    raise InputError(
        'metric must be "numeric_precision", "accuracy", "relative_error" or a function of '
        f"(original, optimized, label), not {metric!r}"
    )
