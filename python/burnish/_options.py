"""The options of `build`, as the library takes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from burnish import _arguments as check
from burnish import _core
from burnish._calibration import Calibration
from burnish._errors import InputError
from burnish._progress import Report
from burnish._records import LiftedLayer


def lifted(layers: object) -> list[LiftedLayer]:
    given = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(isinstance(each, LiftedLayer) for each in given):
        raise InputError(f"lifted_layers must be a list of burnish.LiftedLayer, not {layers!r}")
    return [LiftedLayer(*check.texts("a LiftedLayer's fields", each)) for each in given]


def native_options(report: Report, **given: Any) -> _core.BuildOptions:
    """`calibration` is a `Calibration`. An option that is left out has its default."""
    option = given.get
    precision, quantize = option("precision"), option("quantize")
    return _core.BuildOptions.of(
        str(option("device", "auto")),
        "model" if precision is None else check.text("precision", precision),
        list(check.texts_by_name("layer_precisions", option("layer_precisions")).items()),
        check.texts_by_name("io_formats", option("io_formats")),
        check.texts("padded_outputs", option("padded_outputs", ())),
        check.profiles(option("shapes")),
        check.count("threads", option("threads", 0)),
        check.count("optimization_level", option("optimization_level", 3)),
        check.count("workspace_limit", option("workspace_limit", 1 << 30), bits=63),
        check.path("timing_cache", option("timing_cache") or ""),
        check.texts("disabled_libraries", option("disabled_libraries", ())),
        report,
        check.text("weights", option("weights", "auto")),
        check.count("memory_budget", option("memory_budget", 0), bits=63),
        check.texts_by_name("in_place_outputs", option("in_place_outputs")),
        "none" if quantize is None else check.text("quantize", quantize),
        option("calibration", Calibration())._rows(),
        lifted(option("lifted_layers", ())),
        check.path("reuse", option("reuse") or ""),
        bool(option("retune", True)),
        list(check.texts_by_name("layer_tactics", option("layer_tactics")).items()),
        check.count("tune_streams", option("tune_streams", 1)),
    )
