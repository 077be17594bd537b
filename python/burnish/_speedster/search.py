"""Builds, checks and times one candidate after another, and picks the fastest that passes."""

from __future__ import annotations

import gc
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from burnish._calibration import QUANTIZATIONS
from burnish._errors import Error, InputError, OutOfMemoryError
from burnish._frameworks import is_instance
from burnish._records import LiftedLayer
from burnish._speedster import precisions, timing
from burnish._speedster.guard import Guard, Measured, halves
from burnish._speedster.metrics import NUMERIC_PRECISION, Metric, WrongResultError
from burnish._speedster.precisions import Precision
from burnish._speedster.report import BURNISH, Candidate, Comparison
from burnish._speedster.samples import ENOUGH_TO_CHECK, Sample, Samples
from burnish._speedster.settings import Settings

Model = Callable[..., Any]

_TIMED_SHAPES = 3
_CHECK_SECONDS = 20.0
_THOROUGH_LEVEL = 5
_WORTH_COLLECTING_BYTES = 1 << 20
_MOST_REASON_LINES = 8

_log = logging.getLogger("burnish")


@dataclass(frozen=True)
class Built:
    """`remark` is what a user should know of an engine that works."""

    model: Model
    weight_bytes: int
    remark: str = ""


class Subject(Protocol):
    """A network under optimization. `backend` is what runs its `original`."""

    name: str
    backend: str
    precision: Precision
    weight_bytes: int | None
    original_fits: bool
    notes: list[str]

    @property
    def original(self) -> Model: ...

    def bind(self, model: Model, sample: Sample) -> Callable[[], Any]:
        """A call of `model` on inputs that it may overwrite. The call waits for the device."""

    def reference(self, sample: Sample) -> Any:
        """The original's result, to judge the candidates by."""

    def obstacle(self, precision: Precision) -> str | None:
        """Why this precision plainly cannot work, even once the last candidate is freed."""

    def build(self, precision: Precision, options: Mapping[str, Any]) -> Built: ...

    def measure(self, samples: Sequence[Sample], options: Mapping[str, Any]) -> Measured:
        """Calibrates on the samples, and watches for values that FP16 cannot hold."""

    def release_memory(self) -> None:
        """Gives the device whatever the framework has cached."""


@dataclass(frozen=True)
class _Recipe:
    name: str
    precision: Precision
    options: Mapping[str, Any]
    slow_to_build: bool = False
    # The samples to check it on, if it has been fitted to some of the others.
    held_out: Sequence[Sample] | None = None

    @property
    def lifted_layers(self) -> tuple[LiftedLayer, ...]:
        return tuple(self.options.get("lifted_layers", ()))


class _StoppedError(Exception):
    """Carries a fault in the caller's data or callbacks past the handling of a candidate's own."""


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError) or is_instance(error, "torch", "OutOfMemoryError")


def reason_of(error: BaseException) -> str:
    lines = [line.rstrip() for line in str(error).splitlines() if line.strip()]
    text = "\n".join(lines[:_MOST_REASON_LINES] + ["..."] * (len(lines) > _MOST_REASON_LINES))
    return (
        text if isinstance(error, Error | WrongResultError) else f"{type(error).__name__}: {text}"
    )


def _stoppable(options: Mapping[str, Any]) -> Mapping[str, Any]:
    progress = options.get("progress")
    if not callable(progress):
        return options

    def report(*state: object) -> None:
        try:
            progress(*state)
        except Exception as error:
            raise _StoppedError from error

    return {**options, "progress": report}


class _Search:
    """At most one engine is alive at a time: the last one built, if it passed."""

    def __init__(self, subject: Subject, samples: Samples, settings: Settings) -> None:
        self._subject, self._settings = subject, settings
        by_shape = {s.shapes: s for s in (*samples.held_out[::-1], samples.example)}
        self._timed = [by_shape.pop(samples.example.shapes), *by_shape.values()][:_TIMED_SHAPES]
        self._checked = samples.held_out
        self._held_out = len(samples.held_out)
        self._notes = list(samples.notes)
        self._tried: list[tuple[_Recipe, Candidate]] = []
        self._held: tuple[_Recipe, Built] | None = None
        self._lacked_memory = False
        self._halves = halves(samples)
        self._guard: Guard | None = None

    def _run_original(self, sample: Sample) -> Any:
        try:
            return self._subject.reference(sample)
        except Exception as error:
            kind = OutOfMemoryError if _is_out_of_memory(error) else InputError
            raise kind(
                f"the original model fails on a sample of input_data with the shapes "
                f"{list(sample.shapes)}: {reason_of(error)}"
            ) from error

    def _latency(self, model: Model) -> float:
        calls = (partial(self._subject.bind, model, sample) for sample in self._timed)
        return statistics.fmean(map(timing.median_seconds, calls))

    def _measure_original(self) -> float:
        subject = self._subject
        for sample in self._timed:
            result = self._run_original(sample)
        try:
            # A metric that cannot be computed should not cost a build first.
            self._settings.metric.of_sample(result, result, sample.label)
        except WrongResultError as error:
            self._notes.append(f"The original does not pass against itself: {error}.")
        del result
        return self._latency(subject.original)

    def _why_skipped(self, recipe: _Recipe) -> str | None:
        lowers = recipe.precision is not self._subject.precision or "quantize" in recipe.options
        if lowers and self._settings.threshold == 0:
            return "a metric_drop_ths of 0 allows no lower precision"
        if recipe.precision.needs_gpu and self._settings.device == "cpu":
            return "only a GPU has it"
        if recipe.slow_to_build and self._settings.constrained:
            return 'slow to build; optimization_time="unconstrained" tries it'
        return self._subject.obstacle(recipe.precision)

    def _free(self) -> None:
        self._held = None
        # A collection takes longer than a small model's whole build.
        if self._tried and (self._subject.weight_bytes or math.inf) > _WORTH_COLLECTING_BYTES:
            gc.collect()
        self._subject.release_memory()

    def _judged(self, row: Candidate, recipe: _Recipe, drop: float) -> Candidate:
        precision, threshold = recipe.precision, self._settings.threshold
        row = replace(row, metric_drop=drop if math.isfinite(drop) else None)
        if drop <= threshold:
            return row
        unchanged = precision is self._subject.precision and "quantize" not in recipe.options
        if unchanged and self._settings.metric is NUMERIC_PRECISION and drop <= precision.rounding:
            rounding = f"within the rounding of the model's own precision ({precision.rounding:g})"
            return replace(row, reason="; ".join(filter(None, [rounding, row.reason])))
        reason = f"the metric drop of {drop:.3g} is over {threshold:g}"
        return replace(row, status="rejected", reason=reason)

    def _score(self, model: Model, metric: Metric, sample: Sample) -> float:
        """Each reference is computed again, so that only one sample's outputs are ever held."""
        result = self._subject.bind(model, sample)()
        try:
            return metric.of_sample(self._run_original(sample), result, sample.label)
        except InputError as error:
            raise _StoppedError from error

    def _drop(self, model: Model, held_out: Sequence[Sample] | None) -> float:
        scores: list[float] = []
        is_limited = self._settings.constrained and held_out is None
        deadline = time.perf_counter() + (_CHECK_SECONDS if is_limited else math.inf)
        for sample in held_out or self._checked:
            if len(scores) >= ENOUGH_TO_CHECK and time.perf_counter() > deadline:
                self._checked = self._checked[: len(scores)]
                break
            scores.append(self._score(model, self._settings.metric, sample))
        return sum(scores) / len(scores)

    def _failed(self, row: Candidate, error: Exception) -> Candidate:
        if isinstance(error, _StoppedError):
            raise error
        _log.debug("%s did not pass", row.technique, exc_info=True)
        self._lacked_memory |= _is_out_of_memory(error)
        status = "rejected" if isinstance(error, WrongResultError) else "failed"
        return replace(row, status=status, reason=reason_of(error))

    def _evaluate(self, recipe: _Recipe) -> Candidate:
        row = Candidate(BURNISH, recipe.name, "passed", lifted_layers=recipe.lifted_layers)
        start = time.perf_counter()
        try:
            built = self._subject.build(recipe.precision, recipe.options)
            seconds = time.perf_counter() - start
            row = replace(
                row, reason=built.remark, weight_bytes=built.weight_bytes, build_seconds=seconds
            )
            row = replace(row, latency=self._latency(built.model))
            row = self._judged(row, recipe, self._drop(built.model, recipe.held_out))
        except Exception as error:
            return self._failed(row, error)
        if row.status == "passed":
            self._held = recipe, built
        return row

    def _outcome(self, recipe: _Recipe) -> tuple[_Recipe, Candidate]:
        if reason := self._why_skipped(recipe):
            return recipe, Candidate(BURNISH, recipe.name, "skipped", reason)
        self._free()
        _log.info("%s: trying %s", self._subject.name, recipe.name)
        return recipe, self._evaluate(recipe)

    def _try(self, recipe: _Recipe) -> None:
        self._tried.append(self._outcome(recipe))

    def _guarded(self, options: Mapping[str, Any]) -> Guard:
        if self._guard is None:
            self._free()
            fitted, held_out = self._halves
            measured = self._subject.measure(fitted, options)
            self._guard = Guard(
                measured, fitted, held_out, self._settings.metric, self._settings.threshold
            )
        return self._guard

    def _mend_overflow(self) -> None:
        """Tries a rejected FP16 again, with the layers that overflow it in FP32."""
        for recipe, row in list(self._tried):
            if recipe.precision is not precisions.FP16 or row.status != "rejected":
                continue
            try:
                guard = self._guarded(recipe.options)
            except (Error, WrongResultError):
                _log.debug("the search for overflows failed", exc_info=True)
                return
            if overflows := guard.measured.overflows:
                options = {**recipe.options, "lifted_layers": overflows}
                self._try(
                    _Recipe(
                        "fp16, overflows lifted", recipe.precision, options, held_out=guard.held_out
                    )
                )

    def _with_fewest_lifts(self, recipe: _Recipe) -> tuple[_Recipe, Candidate]:
        subject, quantize = self._subject, recipe.options["quantize"]
        guard = self._guarded(
            {k: v for k, v in recipe.options.items() if k in self._settings.build}
        )
        if not guard.measured.layers[quantize]:
            return recipe, Candidate(
                BURNISH, recipe.name, "skipped", "it applies to no layer of this model"
            )

        def score(options: Mapping[str, Any], metric: Metric, samples: Sequence[Sample]) -> float:
            untuned = {**recipe.options, **options, "optimization_level": 0}
            model = subject.build(recipe.precision, untuned).model
            return statistics.fmean(self._score(model, metric, sample) for sample in samples)

        reason = "no choice of layers to lift meets the limit"
        last = recipe, Candidate(BURNISH, recipe.name, "rejected", reason)

        def attempt(options: Mapping[str, Any]) -> float:
            nonlocal last
            options = {**recipe.options, **options}
            last = self._outcome(replace(recipe, options=options, held_out=guard.held_out))
            return math.inf if last[1].metric_drop is None else last[1].metric_drop

        self._free()
        precision = "model" if recipe.precision is subject.precision else recipe.precision.name
        guard.search(quantize, precision, recipe.lifted_layers, score, attempt)
        return last

    def _try_quantized(self, options: Mapping[str, Any]) -> None:
        """The layers that are not quantized get the narrowest precision that has passed."""
        asked, on_gpu = self._settings.quantize, self._settings.device != "cpu"
        passed = [recipe for recipe, row in self._tried if row.status == "passed" and on_gpu]
        base = passed[-1] if passed else _Recipe("", self._subject.precision, options)
        for quantize in [asked] if asked else QUANTIZATIONS if on_gpu else ["int8"]:
            recipe = _Recipe(
                quantize, base.precision, {**base.options, "quantize": quantize}, not asked
            )
            attempt = self._outcome if self._why_skipped(recipe) else self._with_fewest_lifts
            try:
                self._tried.append(attempt(recipe))
            except Exception as error:
                row = self._failed(Candidate(BURNISH, recipe.name, "failed"), error)
                self._tried.append((recipe, row))
        rows = [row for recipe, row in self._tried if "quantize" in recipe.options]
        if (statuses := {row.status for row in rows}) >= {"rejected"} and "passed" not in statuses:
            self._notes.append(
                "No quantized candidate meets the limit, so the result is unquantized."
            )

    def _fastest(self) -> tuple[_Recipe, Candidate] | None:
        passed = [pair for pair in self._tried if pair[1].status == "passed"]
        return min(passed, key=lambda pair: pair[1].latency or math.inf, default=None)

    def _engine_of(self, recipe: _Recipe) -> Model:
        """The timing cache makes a second build choose the kernels that were measured."""
        if self._held is not None and self._held[0] is recipe:
            return self._held[1].model
        self._free()
        return self._subject.build(recipe.precision, recipe.options).model

    def _no_room(self, reasons: Mapping[str, str | None]) -> OutOfMemoryError:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        return OutOfMemoryError(
            f"{self._subject.name} does not fit on {self._settings.device}{lines}\n"
            '  free some of its memory, or pass another device, such as "cpu"'
        )

    def run(self) -> tuple[Model | None, Comparison]:
        subject = self._subject
        options = _stoppable(self._settings.build)
        allowed = (subject.precision, *precisions.below(subject.precision))
        recipes = [_Recipe(precision.name, precision, options) for precision in allowed]
        obstacles = {recipe.name: self._why_skipped(recipe) for recipe in recipes}
        if not subject.original_fits and all(obstacles.values()):
            raise self._no_room(obstacles)
        latency = self._measure_original()
        for recipe in recipes:
            self._try(recipe)
        self._mend_overflow()
        self._try_quantized(options)
        best = self._fastest()
        if best and "optimization_level" not in options:
            thorough = {**best[0].options, "optimization_level": _THOROUGH_LEVEL}
            name = f"{best[0].name}, level {_THOROUGH_LEVEL} tuning"
            self._try(replace(best[0], name=name, options=thorough, slow_to_build=True))
            best = self._fastest()

        original = chosen = Candidate(
            subject.backend,
            subject.precision.name,
            "passed",
            latency=latency,
            weight_bytes=subject.weight_bytes,
        )
        if len(self._checked) < self._held_out:
            self._notes.append(
                f"The model is slow, so {len(self._checked)} of {self._held_out} held-out samples "
                'were checked; optimization_time="unconstrained" checks them all.'
            )
        model = None
        if best and (best[1].latency or math.inf) < latency:
            model, chosen = self._engine_of(best[0]), best[1]
        elif not best and not subject.original_fits and self._lacked_memory:
            raise self._no_room({row.technique: row.reason for _, row in self._tried})
        else:
            self._free()
            verdict = "was faster" if best else "passed"
            self._notes.append(f"No candidate {verdict}, so the original is returned.")
        return model, Comparison(
            subject.name,
            original,
            chosen,
            tuple(row for _, row in self._tried),
            round(statistics.fmean(sample.batch_size for sample in self._timed)),
            len(best[0].held_out if model and best and best[0].held_out else self._checked),
            (*subject.notes, *self._notes),
        )


def search(
    subject: Subject, samples: Samples, settings: Settings
) -> tuple[Model | None, Comparison]:
    """Gives the fastest engine that passes, or None if the original is to stay."""
    try:
        return _Search(subject, samples, settings).run()
    except _StoppedError as stopped:
        raise (stopped.__cause__ or stopped) from None
