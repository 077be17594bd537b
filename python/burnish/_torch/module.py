"""What `burnish.compile` returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from burnish._engine import Engine
from burnish._errors import InputError
from burnish._progress import Progress, reporting
from burnish._torch import archive
from burnish._torch.engines import refit_launcher, with_less_memory
from burnish._torch.launcher import Launcher
from burnish._torch.options import CompileOptions
from burnish._torch.plan import Plan
from burnish._torch.report import Report
from burnish._torch.signature import Signature
from burnish._torch.store import LoadContext
from burnish._torch.trees import LEAF
from burnish._torch.weights import Architecture, Keeper, new_weights, retained
from burnish._torch_call import reader

_MOST_SHAPES_REMEMBERED = 4096

Runner = Callable[[list[torch.Tensor]], Any]
# Given positional arguments like those of an earlier call, it returns the result in a list.
Shortcut = Callable[[Sequence[Any]], list[Any] | None]

_plain_key = reader().key


@dataclass(slots=True)
class _Ways:
    """How one build runs each set of shapes that it has seen, and the last call's shortcut."""

    known: dict[Hashable, tuple[Runner, Shortcut | None]] = field(default_factory=dict)
    shortcut: Shortcut | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Ways:
        """They are bound to one module's state."""
        return _Ways()


@dataclass(frozen=True, eq=False)
class Build:
    """A call runs the first of `plans` that fits. `options` and `architecture` serve a refit."""

    signature: Signature
    dtypes: Sequence[torch.dtype]
    plans: Sequence[Plan]
    options: CompileOptions
    architecture: Architecture
    shares_state: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Build:
        return replace(self, plans=copy.deepcopy(self.plans, memo))


def _run_unless_aliased(plan: Plan, *tensors: torch.Tensor) -> Sequence[Any]:
    """The graph was traced for distinct tensors, so a write to one would not show in the other.

    Tensors with gaps may interleave, so only the first element of such a one counts.
    """
    reach, reaching = 0, -1
    for start, index in sorted((x.data_ptr(), i) for i, x in enumerate(tensors) if x.numel()):
        if start < reach and (written := {index, reaching}.intersection(plan.written)):
            raise InputError(
                f'"{plan.sizes.names[min(written)]}" is updated in place, and shares its memory '
                "with another argument; pass a copy as that one"
            )
        end = start + (tensors[index].nbytes if tensors[index].is_contiguous() else 1)
        if end > reach:
            reach, reaching = end, index
    return plan.run(*tensors)


def _refitted_plan(
    plan: Plan, weights: Mapping[str, torch.Tensor], keeper: Keeper, options: CompileOptions
) -> Plan:
    recipe = plan.recipe
    changed = {name: weights[name] for name in recipe.unlisted if name in weights}
    recipe = replace(recipe, unlisted={**recipe.unlisted, **retained(changed, options.weights)})
    launchers: list[Launcher] = []
    for old, blueprint in zip(plan.launchers, recipe.blueprints, strict=True):
        left = with_less_memory(options, (launcher.engine for launcher in launchers))
        launchers.append(refit_launcher(old, blueprint, {**weights, **recipe.unlisted}, left))
    held = {
        name: keeper.keep(weights[name], old.device, name in recipe.state)
        if name in weights
        else old
        for name, old in plan.held.items()
    }
    return replace(plan, launchers=launchers, held=held, recipe=recipe)


class CompiledModule(nn.Module):
    """A module whose work is done by engines. It is called like the original, and is thread-safe.

    Attributes:
        report: What was converted, and what stays in PyTorch and why. It is printable.
        device: Where it runs.
    """

    __module__ = "burnish"
    _stored_kind: ClassVar[str] = "module"

    def __init__(self, build: Build, device: torch.device, report: Report) -> None:
        super().__init__()
        self.training = False
        self.device = device
        self.report = report
        self._build = build
        self._ways = _Ways()

    @property
    def engines(self) -> list[Engine]:
        """In the order in which they run."""
        return [launcher.engine for plan in self._build.plans for launcher in plan.launchers]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)  # type: ignore[no-untyped-call]
        shortcut = self._ways.shortcut
        if shortcut and not kwargs and (results := shortcut(args)):
            return results[0]
        leaves = self._build.signature.leaves_of(args, kwargs)
        return self._runner(leaves)(leaves)

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        """Whether these arguments have the structure, types and shapes that it was compiled for."""
        return self._prepared(args, kwargs) is not None

    def module(self) -> Self:
        """Itself. Torch-TensorRT's scripts call this on what they load."""
        return self

    def _prepared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        try:
            leaves = self._build.signature.leaves_of(args, kwargs)
            return functools.partial(self._runner(leaves), leaves)
        except InputError:
            return None

    def _runner(self, leaves: list[torch.Tensor]) -> Runner:
        ways = self._ways
        key = _plain_key(leaves) or tuple(
            [(x.shape, x.dtype, x.device, x.is_neg(), x.layout, type(x)) for x in leaves]
        )
        way = ways.known.get(key)
        if way is None:
            if len(ways.known) >= _MOST_SHAPES_REMEMBERED:
                ways.known.clear()
            plan = self._plan_for(leaves)
            way = ways.known[key] = self._new_runner(plan, leaves), self._new_shortcut(plan, leaves)
        runner, ways.shortcut = way
        return runner

    def _plan_for(self, leaves: list[torch.Tensor]) -> Plan:
        build = self._build
        if not build.plans:
            raise InputError("a dry run builds nothing to call; compile without dryrun")
        for name, x, dtype in zip(build.signature.leaf_names, leaves, build.dtypes, strict=True):
            if (
                not (x.is_cpu or x.is_cuda)
                or x.layout is not torch.strided
                or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            ):
                raise InputError(f'"{name}" must be a dense tensor on the CPU or a CUDA device')
            if x.dtype != dtype:
                raise InputError(
                    f'"{name}" is {x.dtype}, but the module was compiled for {dtype}; convert it'
                )
        shapes = [tuple(x.shape) for x in leaves]
        objections = []
        for plan in build.plans:
            objections.append(plan.sizes.objection(shapes))
            if objections[-1] is None:
                return plan
        raise InputError(objections[0])

    def _new_shortcut(self, plan: Plan, leaves: list[torch.Tensor]) -> Shortcut | None:
        """For a module that is nothing but an engine, one native call checks and runs it all."""
        plain = self._build.signature.takes_leaves and plan.output is LEAF and not plan.written
        if not plain or plan.sole_launcher is None or not plan.sole_launcher.has_shortcut:
            return None
        return plan.sole_launcher.call.at_shapes([x.shape for x in leaves]).attempt

    def _new_runner(self, plan: Plan, leaves: list[torch.Tensor]) -> Runner:
        """Runs once for each set of shapes, so that a call has nothing left to check."""
        run, build, device = plan.run, plan.output.build, self.device
        if plan.written and len(leaves) > 1:
            run = functools.partial(_run_unless_aliased, plan)
        if all(x.device == device and not x.is_neg() for x in leaves):
            if plan.output is LEAF:
                return lambda tensors: run(*tensors)[0]
            return lambda tensors: build(iter(run(*tensors)))
        home = device if any(x.device == device for x in leaves) else leaves[0].device

        def run_moved(tensors: list[torch.Tensor]) -> Any:
            with torch.no_grad():
                moved = [x.to(device).resolve_neg() for x in tensors]
                results = run(*moved)
                for index in plan.written:
                    tensors[index].copy_(moved[index])
                return build(x.to(home) if isinstance(x, torch.Tensor) else x for x in results)

        return run_moved

    def refit(self, weights: nn.Module | Mapping[str, torch.Tensor]) -> None:
        """Takes new weights from a module of the same architecture, or from its state_dict.

        Nothing is traced or tuned. If it fails, the old weights stay in force.
        """
        self._adopt(self._refitted(weights))

    def _refitted(self, source: Any) -> Build:
        build = self._build
        if not build.plans:
            raise InputError("a dry run builds nothing to refit; compile without dryrun")
        state = build.architecture.checked_state(source)
        changes = [new_weights(plan.recipe, state) for plan in build.plans]
        keeper = Keeper(build.options.weights != "borrow", build.shares_state)
        plans: list[Plan] = []
        with reporting(build.options.progress) as progress:
            options = replace(build.options, progress=progress)
            for plan, weights in zip(build.plans, changes, strict=True):
                left = with_less_memory(options, (x.engine for p in plans for x in p.launchers))
                plans.append(_refitted_plan(plan, weights, keeper, left))
        return replace(build, plans=plans)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """The same as `refit`, so it needs every weight."""
        self.refit(state_dict)
        return nn.modules.module._IncompatibleKeys([], [])

    def _adopt(self, build: Build) -> None:
        # In this order, a call in another thread cannot put an old runner in the new table.
        self._build = build
        self._ways = _Ways()

    def _report_to(self, progress: Progress) -> None:
        """A refit must not report to a display that has closed."""
        self._build = replace(self._build, options=replace(self._build.options, progress=progress))

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, as a frozen part of a larger model does."""
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `half` end here. Each is allowed if it would change nothing."""
        floats = [dtype for dtype in self._build.dtypes if dtype.is_floating_point]
        before = torch.empty(0, dtype=floats[0] if floats else torch.int64, device=self.device)
        after = fn(before)
        if (after.device, after.dtype) != (before.device, before.dtype):
            raise InputError(
                "a compiled module cannot be moved or converted; compile it with device= or "
                "precision="
            )
        return self

    def extra_repr(self) -> str:
        return f"{self.device}: {str(self.report).splitlines()[0]}"

    def _write(self, folder: Path) -> dict[str, Any]:
        build = self._build
        if not build.plans:
            raise InputError("a dry run builds nothing to save; compile without dryrun")
        return {
            "device": str(self.device),
            "report": self.report.to_json(),
            "architecture": asdict(build.architecture),
            **archive.write_plans(folder, build.signature, build.dtypes, build.plans),
        }

    @classmethod
    def _read(cls, folder: Path, manifest: dict[str, Any], context: LoadContext) -> CompiledModule:
        device = context.device_for(manifest["device"])
        signature, dtypes, plans = archive.read_plans(folder, manifest, device, context)
        architecture = Architecture(**manifest["architecture"])
        build = Build(signature, dtypes, plans, CompileOptions(), architecture)
        return CompiledModule(build, device, Report.from_json(manifest["report"]))
