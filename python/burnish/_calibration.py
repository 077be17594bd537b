"""The ranges that INT8 and FP8 need."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from burnish import _arguments as check
from burnish import _core, _frameworks
from burnish._errors import InputError
from burnish._records import TensorRange

PERCENTILE = 99.999
METHODS = ("mse", "minmax", "entropy", "percentile")
NEED_RANGES = ("int8", "fp8")
QUANTIZATIONS = (*NEED_RANGES, "int8-weights", "int4-weights")

Samples = check.Path | Iterable[Mapping[str, Any]]


class Calibration(dict[str, TensorRange]):
    """Each tensor's range, by its name."""

    __module__ = "burnish"

    @classmethod
    def _of(cls, rows: Mapping[str, tuple[Any, ...]]) -> Calibration:
        return cls({name: TensorRange(*row) for name, row in rows.items()})

    @classmethod
    def load(cls, path: check.Path) -> Calibration:
        """Reads a calibration cache, which TensorRT or `save` wrote."""
        return cls._of(_core.load_calibration(check.path("the calibration cache", path)))

    def save(self, path: check.Path) -> None:
        """Writes TensorRT's format atomically."""
        _core.save_calibration(check.path("the calibration cache", path), self._rows())

    def _rows(self) -> dict[str, TensorRange]:
        for name, each in check.by_name("the calibration", self).items():
            if not isinstance(each, TensorRange):
                raise InputError(f'the calibration of "{name}" is {each!r}; give a TensorRange')
        return dict(self)


def known_ranges(calibration: object) -> Calibration | None:
    """None if it holds samples, which still have to be run."""
    if calibration is None:
        return Calibration()
    if isinstance(calibration, str | os.PathLike) and not os.path.isdir(calibration):
        return Calibration.load(calibration)
    return calibration if isinstance(calibration, Calibration) else None


def check_use(quantize: object, calibration: object, method: object) -> None:
    """Finds these faults before any sample is run."""
    if quantize not in (None, "none", *QUANTIZATIONS):
        raise InputError(f"quantize is {quantize!r}; give one of {', '.join(QUANTIZATIONS)}")
    if method not in METHODS:
        raise InputError(f"the calibration method is {method!r}; give one of {', '.join(METHODS)}")
    if calibration is not None and quantize not in NEED_RANGES:
        raise InputError('calibration serves only quantize="int8" and "fp8"; give one of those')


def add_sample(calibrator: _core.Calibrator, sample: object, number: int) -> None:
    try:
        named = check.by_name("it", sample)
        arrays = {name: _frameworks.borrow(name, value) for name, value in named.items()}
    except InputError as error:
        raise InputError(f"sample {number}: {error}") from None
    calibrator.add({name: array.view for name, array in arrays.items()})


def add_samples(calibrator: _core.Calibrator, network: _core.Network, samples: object) -> None:
    if isinstance(samples, str | os.PathLike):
        calibrator.add_folder(samples, network)
    elif isinstance(samples, Iterable):
        for number, sample in enumerate([samples] if isinstance(samples, Mapping) else samples):
            add_sample(calibrator, sample, number)
    else:
        raise InputError(
            f"the samples are a {type(samples).__name__}; give an iterable of dicts by input name, "
            "or a folder of .npy or .npz files"
        )
