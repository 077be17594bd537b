"""Writes and reads the PyTorch results, of which an unoptimized original is the awkward one."""

from __future__ import annotations

import json
import pathlib
import pickle
import sys
from typing import Any

import torch
from torch import nn

from burnish._errors import InputError, UnsupportedError
from burnish._speedster import records
from burnish._speedster.modules import is_huggingface, traced_call
from burnish._speedster.placement import home_of, sample_on
from burnish._speedster.search import reason_of
from burnish._torch import store
from burnish._torch.assemble import assemble
from burnish._torch.capture import Capture, capture
from burnish._torch.options import CompileOptions
from burnish._torch.partition import operator_name

_MODULE_FILE = "module.pt"


def _harmless_globals(path: pathlib.Path) -> list[Any]:
    """Module classes that are imported already, and PyTorch's layer functions."""
    allowed = []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
        module, _, attribute = name.rpartition(".")
        found = getattr(sys.modules.get(module), attribute, None)
        if found is None:
            raise InputError(
                f"the saved original could not be traced, so it needs its class; import or define "
                f"{name} before calling load_model"
            )
        is_layer = isinstance(found, type) and issubclass(found, nn.Module)
        if not is_layer and module not in ("torch.nn.functional", "torch._C._nn"):
            raise InputError(f"the module holds a {name}, which load_model does not unpickle")
        allowed.append((found, name))
    return allowed


def _without_engines(captured: Capture) -> nn.Module:
    nodes = (node for trace in captured.traces for node in trace.graph.graph.nodes)
    operators = {operator_name(node) for node in nodes if node.op == "call_function"}
    return assemble(captured, CompileOptions(torch_executed_ops=sorted(operators), progress=False))


def _write_original(model: nn.Module, record: records.Record, folder: pathlib.Path) -> str:
    if is_huggingface(model) and type(model).__module__.startswith("transformers."):
        model.save_pretrained(folder)  # type: ignore[operator]
        return "transformers-original"
    reason = "it was loaded as a module"
    if record.example is not None:
        example = sample_on(record.example, torch.device(home_of(model)))
        call, dims = traced_call(example, record.axes or [])
        try:
            store.write(_without_engines(capture(model, call.args, call.kwargs, dims)), folder)
            return "torch"
        except UnsupportedError as error:
            reason = reason_of(error)
    try:
        torch.save(model, folder / _MODULE_FILE)
        _harmless_globals(folder / _MODULE_FILE)
    except (InputError, pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"this is the original module, and it can be stored neither as a graph ({reason}) nor "
            f"as plain layers ({reason_of(error)}); save its state_dict with torch.save"
        ) from error
    return "module-original"


def write(model: Any, folder: pathlib.Path) -> str:
    """Returns the kind of what it wrote."""
    if not isinstance(model, nn.Module):
        from burnish._torch.pipelines.assembly import StoredPipeline

        model = StoredPipeline(model)
    if hasattr(model, "_stored_kind"):
        store.write(model, folder)
        return "torch"
    if record := records.recall(model):
        return _write_original(model, record, folder)
    raise InputError(
        f"this {type(model).__name__} is not optimized; save what optimize_model or "
        "burnish.compile returned"
    )


def _read_transformers(folder: pathlib.Path, device: str) -> Any:
    import transformers

    config = json.loads((folder / "config.json").read_bytes())
    kind = getattr(transformers, config["architectures"][0])
    return kind.from_pretrained(folder, dtype="auto", local_files_only=True).to(device).eval()


def _read_module(folder: pathlib.Path, device: str) -> Any:
    with torch.serialization.safe_globals(_harmless_globals(folder / _MODULE_FILE)):
        return torch.load(folder / _MODULE_FILE, map_location=device, weights_only=True)


def read(kind: str, folder: pathlib.Path, device: str, pipe: Any, options: dict[str, Any]) -> Any:
    if kind == "torch":
        return store.load(folder, device=device, pipe=pipe, **options)
    readers = {"transformers-original": _read_transformers, "module-original": _read_module}
    if kind not in readers:
        raise InputError(f'{folder} holds a "{kind}", which this Burnish does not know; upgrade it')
    try:
        return readers[kind](folder, device)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot load {folder}: {reason_of(error)}") from error
