"""Plans as JSON, engine files and plain tensors. Reading them unpickles and evaluates nothing."""

from __future__ import annotations

import collections
import dataclasses
import enum
import importlib
import math
import operator
import pickle
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from burnish._build import load
from burnish._errors import InputError, UnsupportedError
from burnish._torch.blueprint import Blueprint
from burnish._torch.launcher import Launcher
from burnish._torch.plan import Plan, Recipe
from burnish._torch.signature import Signature
from burnish._torch.sizes import Sizes
from burnish._torch.split import retarget
from burnish._torch.store import LoadContext
from burnish._torch.trees import LEAF, Tree

_HELD, _UNLISTED = "tensors.pt", "refit.pt"
_TORCH_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
# A class is looked up only in a package that is already imported, or in one of these.
_TRUSTED_PACKAGES = ("collections", "torch", "transformers", "diffusers")
_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        operator: "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ "
        "or_ xor not_ lshift rshift",
        math: "ceil floor trunc sqrt log2",
        torch: "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum _sym_sqrt",
    }.items()
    for name in names.split()
} | {"round": round}


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _find_class(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is None and module.partition(".")[0] in _TRUSTED_PACKAGES:
        try:
            found = importlib.import_module(module)
        except ImportError:
            return None
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _encode(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": [_class_name(type(value)), value.name]}
    if isinstance(value, np.generic | np.ndarray):
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {kind: [value.dtype.name, value.tolist()]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, _TORCH_ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, torch._ops.OpOverload):
        return {"operator": str(value)}
    if isinstance(value, torch._ops.HigherOrderOperator):
        return {"operator": f"higher_order.{value.__name__}"}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"function": name}
    raise UnsupportedError(f"cannot save a module that has {value!r} among its constants")


def _find_operator(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OperatorBase):
        raise UnsupportedError(
            f"the saved module runs {name} in PyTorch; import the package that defines it first"
        )
    return found


def _decode(data: Any, nodes: Mapping[str, fx.Node] = types.MappingProxyType({})) -> Any:
    if isinstance(data, list):
        return [_decode(item, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    match next(iter(data.items())):
        case "tuple", items:
            return tuple(_decode(items, nodes))
        case "dict", items:
            return dict(_decode(items, nodes))
        case "complex", parts:
            return complex(*parts)
        case "torch", name if isinstance(getattr(torch, name), _TORCH_ENUMS):
            return getattr(torch, name)
        case "device", name:
            return torch.device(name)
        case "node", name:
            return nodes[name]
        case "operator", name:
            return _find_operator(name)
        case "function", name:
            return _FUNCTIONS[name]
        case "array", [dtype, values]:
            return np.array(values, dtype)
        case "number", [dtype, value]:
            return np.array(value, dtype)[()]
        case "enum", [cls, name]:
            found = _find_class(cls)
            if found is None or not issubclass(found, enum.Enum):
                raise UnsupportedError(f"the saved module uses {cls}; import it first")
            return found[name]
    raise ValueError(data)


def _encode_tree(tree: Tree) -> Any:
    if tree.kind == "leaf":
        return None
    if tree.kind == "constant":
        return {"constant": _encode(tree.value)}
    return {
        "kind": tree.kind,
        "class": _class_name(tree.value),
        "fields": getattr(tree.value, "_fields", None),
        "keys": _encode(list(tree.keys)),
        "children": [_encode_tree(child) for child in tree.children],
    }


def _container_class(data: Mapping[str, Any]) -> type:
    """Where the class is not at hand, a stand-in with the same name and members."""
    cls, name = _find_class(data["class"]), data["class"].replace(":", ".").rpartition(".")[2]
    if data["kind"] == "sequence":
        if cls is not None and issubclass(cls, tuple | list | collections.deque):
            return cls
        return collections.namedtuple(name, data["fields"]) if data["fields"] else tuple
    if data["kind"] == "mapping":
        safe = cls is not None and issubclass(cls, dict | collections.UserDict)
        return cls if cls is not None and safe else _Members
    if cls is not None and (dataclasses.is_dataclass(cls) or not hasattr(cls, "__del__")):
        return cls
    return type(name, (types.SimpleNamespace,), {})


class _Members(dict[Any, Any]):
    """Stands in for a mapping whose entries may also have been attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _decode_tree(data: Any) -> Tree:
    if data is None:
        return LEAF
    if "constant" in data:
        return Tree("constant", _decode(data["constant"]))
    children = tuple(map(_decode_tree, data["children"]))
    return Tree(data["kind"], _container_class(data), tuple(_decode(data["keys"])), children)


def _encode_graph(graph: fx.GraphModule) -> Any:
    return {
        "bodies": {
            name: _encode_graph(body)
            for name, body in graph.named_children()
            if isinstance(body, fx.GraphModule)
        },
        "nodes": [
            [node.name, node.op, *_encode([node.target, node.args, dict(node.kwargs)])]
            for node in graph.graph.nodes
        ],
    }


def _decode_graph(data: Mapping[str, Any]) -> fx.GraphModule:
    """FX prints a graph as Python, so no text from the file may be more than a name."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, op, *parts in data["nodes"]:
        target, args, kwargs = _decode(parts, nodes)
        allowed = {
            "placeholder": isinstance(target, str) and target.isidentifier(),
            "get_attr": isinstance(target, str) and target.isidentifier(),
            "call_function": callable(target),
            "call_method": target == "launch",
            "output": target == "output",
        }
        if not allowed[op] or not all(key.isidentifier() for key in kwargs):
            raise ValueError(name)
        nodes[name] = graph.create_node(op, target, args, kwargs)
    return fx.GraphModule(
        {name: _decode_graph(body) for name, body in data["bodies"].items()}, graph
    )


def _encode_signature(signature: Signature) -> Any:
    defaults = {}
    for name, tree in signature.defaults.items():
        # A default that cannot be stored still holds. It just cannot be spelled out in a call.
        try:
            defaults[name] = _encode_tree(tree)
        except UnsupportedError:
            continue
    return {
        "positional": signature.positional,
        "arguments": {name: _encode_tree(tree) for name, tree in signature.arguments.items()},
        "defaults": defaults,
        "by_position": signature.by_position,
    }


def _decode_signature(data: Mapping[str, Any]) -> Signature:
    arguments, defaults = (
        {name: _decode_tree(tree) for name, tree in data[part].items()}
        for part in ("arguments", "defaults")
    )
    return Signature(tuple(data["positional"]), arguments, defaults, data["by_position"])


def _encode_recipe(recipe: Recipe) -> Any:
    return {
        "blueprints": [[each.opset, _encode(each.steps)] for each in recipe.blueprints],
        "keys": recipe.keys,
        "dtypes": _encode(recipe.dtypes),
        "state": sorted(recipe.state),
    }


def _decode_recipe(data: Mapping[str, Any], unlisted: Mapping[str, torch.Tensor]) -> Recipe:
    blueprints = [Blueprint(opset, _decode(steps)) for opset, steps in data["blueprints"]]
    dtypes = _decode(data["dtypes"])
    return Recipe(blueprints, data["keys"], dtypes, unlisted, frozenset(data["state"]))


def _read_tensors(file: Path, places: Any) -> Any:
    try:
        with torch.inference_mode(False):
            return torch.load(file, map_location=places, weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"{file} is damaged; save the module again") from error


def _engine_file(folder: Path, plan: int, index: int) -> Path:
    return folder / f"{plan}-{index}.engine"


def write_plans(
    folder: Path, signature: Signature, dtypes: Sequence[torch.dtype], plans: Sequence[Plan]
) -> dict[str, Any]:
    manifest = {
        "signature": _encode_signature(signature),
        "dtypes": _encode(list(dtypes)),
        "plans": [
            {
                "sizes": plan.sizes.to_json(),
                "output": _encode_tree(plan.output),
                "glue": _encode_graph(plan.glue),
                "engine_inputs": [launcher.inputs for launcher in plan.launchers],
                "written": plan.written,
                "recipe": _encode_recipe(plan.recipe),
            }
            for plan in plans
        ],
    }
    for number, plan in enumerate(plans):
        for index, launcher in enumerate(plan.launchers):
            launcher.engine.save(_engine_file(folder, number, index))
    # One file, so that state which several plans share is shared again when it is read.
    torch.save([dict(plan.held) for plan in plans], folder / _HELD)
    torch.save([dict(plan.recipe.unlisted) for plan in plans], folder / _UNLISTED)
    return manifest


def read_plans(
    folder: Path, manifest: Mapping[str, Any], device: torch.device, context: LoadContext
) -> tuple[Signature, list[torch.dtype], list[Plan]]:
    saved = torch.device(manifest["device"])
    held = _read_tensors(folder / _HELD, {str(saved): str(device)})
    unlisted = _read_tensors(folder / _UNLISTED, "cpu")
    plans = []
    for number, (data, tensors) in enumerate(zip(manifest["plans"], held, strict=True)):
        glue = retarget(_decode_graph(data["glue"]), saved, device)
        launchers = [
            Launcher(
                load(_engine_file(folder, number, i), device=str(device), **context.engine_options),
                inputs,
            )
            for i, inputs in enumerate(data["engine_inputs"])
        ]
        sizes, output = Sizes.from_json(data["sizes"]), _decode_tree(data["output"])
        recipe = _decode_recipe(data["recipe"], unlisted[number])
        plans.append(Plan(sizes, output, glue, launchers, tensors, data["written"], recipe))
    return _decode_signature(manifest["signature"]), _decode(manifest["dtypes"]), plans
