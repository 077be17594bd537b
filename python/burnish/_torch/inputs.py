"""Example inputs, and the three ways to say which of their axes vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export.dynamic_shapes import Dim, _DimHint, _DimHintType

from burnish import _arguments as check
from burnish._errors import InputError
from burnish._records import Shape, ShapeRange
from burnish._torch.signature import Signature
from burnish._torch.trees import Tree

UNBOUNDED = 2**63 - 1
_DTYPE_ALIASES = {
    "f16": "float16", "fp16": "float16", "bf16": "bfloat16", "f32": "float32", "fp32": "float32",
    "f64": "float64", "fp64": "float64", "f8": "float8_e4m3fn", "fp8": "float8_e4m3fn",
    "i8": "int8", "u8": "uint8", "i32": "int32", "i64": "int64", "b": "bool",
}  # fmt: skip


def torch_dtype(given: Any) -> torch.dtype:
    """Takes a torch or NumPy type, or a name such as "float16", "half" or "fp16"."""
    name = str(getattr(given, "name", getattr(given, "__name__", given))).removeprefix("torch.")
    dtype = getattr(torch, _DTYPE_ALIASES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{given!r} is not an element type; give one such as torch.float16")
    return dtype


class Input:
    """Stands for an example tensor: one `shape`, or a range that is tuned at `opt_shape`.

    `dtype` is by default that of the module's weights. Where values are needed, they are drawn
    from the half-open `tensor_domain`. A compiled module takes any memory `format`.
    """

    __module__ = "burnish"

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: Any = None,
        format: Any = None,  # noqa: A002
        tensor_domain: tuple[float, float] = (0, 2),
        name: str = "",
    ) -> None:
        bounds = (min_shape, opt_shape, max_shape)
        if [bound is None for bound in bounds] != [shape is not None] * 3:
            raise InputError("an Input takes either shape, or min_shape, opt_shape and max_shape")
        shapes = [check.shape("an Input's shape", shape if b is None else b) for b in bounds]
        self.min_shape, self.opt_shape, self.max_shape = _ordered("an Input", ShapeRange(*shapes))
        self.dtype = None if dtype is None else torch_dtype(dtype)
        self.tensor_domain = tensor_domain
        self.name = name

    def __repr__(self) -> str:
        sizes = f"min_shape={self.min_shape}, opt_shape={self.opt_shape}, max_shape="
        sizes = "" if self.min_shape == self.max_shape else sizes
        return f"Input({sizes}{self.max_shape}, dtype={self.dtype})"

    @property
    def shape(self) -> Shape | dict[str, Shape]:
        """For a range, its three shapes by the names of their keywords."""
        if self.min_shape == self.max_shape:
            return self.opt_shape
        return {name: getattr(self, name) for name in ("min_shape", "opt_shape", "max_shape")}

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> torch.Tensor:
        """A tensor on the host, of "min_shape", "opt_shape" or "max_shape"."""
        if optimization_profile_field not in ("min_shape", "opt_shape", "max_shape"):
            raise InputError('example_tensor takes "min_shape", "opt_shape" or "max_shape"')
        return self._sample(getattr(self, optimization_profile_field), torch.float32)

    def _sample(self, shape: Shape, default: torch.dtype) -> torch.Tensor:
        low, high = self.tensor_domain
        values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        dtype = self.dtype or default
        values = low + values * (high - low)
        return (values if dtype.is_floating_point else values.floor()).to(dtype)


def _ordered(what: str, shapes: ShapeRange) -> ShapeRange:
    if len(set(map(len, shapes))) > 1 or any(
        not low <= opt <= high for low, opt, high in zip(*shapes, strict=True)
    ):
        raise InputError(
            f"{what} has the range {shapes.min}, {shapes.opt}, {shapes.max}; give min, opt and max "
            "shapes of one rank, in that order on every axis"
        )
    return shapes


@dataclass(frozen=True)
class Axis:
    """An axis that varies. With `may_be_fixed`, it is no error if the module fixes it."""

    low: int
    high: int
    named: Dim | None = None
    may_be_fixed: bool = False


@dataclass(frozen=True, eq=False)
class Example:
    """One tensor of the example call, at the shape to tune for. `cast` is applied on entry."""

    name: str
    tensor: torch.Tensor
    axes: Mapping[int, Axis]
    cast: torch.dtype | None = None


def is_example(value: object) -> bool:
    return isinstance(value, torch.Tensor | Input)


def resized(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """A tensor of another shape whose values are as valid as these: cut short, or repeated."""
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    for axis, (have, want) in enumerate(zip(tensor.shape, shape, strict=True)):
        if have != want:
            tensor = tensor.index_select(axis, torch.arange(want, device=tensor.device) % have)
    return tensor


def _varying(low: Shape, high: Shape) -> dict[int, Axis]:
    return {i: Axis(a, b) for i, (a, b) in enumerate(zip(low, high, strict=True)) if a != b}


def example_of(name: str, leaf: torch.Tensor | Input, weight_type: torch.dtype) -> Example:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided or leaf.is_meta or leaf.is_nested:
            raise InputError(f'the example for "{name}" must be a dense tensor with values')
        return Example(name, leaf.detach(), {})
    tensor = leaf._sample(leaf.opt_shape, weight_type)
    # Torch-TensorRT's scripts declare FP16 inputs for a module whose weights are FP32.
    narrow = tensor.is_floating_point() and tensor.itemsize < weight_type.itemsize
    axes = _varying(leaf.min_shape, leaf.max_shape)
    return Example(name, tensor, axes, weight_type if narrow else None)


def checked_profiles(shapes: Any, ranks: Mapping[str, int]) -> list[dict[str, ShapeRange]]:
    profiles = check.profiles(shapes)
    for profile in profiles:
        for name, shape_range in profile.items():
            if name not in ranks:
                raise InputError(f'shapes names "{name}", but the tensor inputs are {list(ranks)}')
            if len(_ordered(f'shapes["{name}"]', shape_range).opt) != ranks[name]:
                raise InputError(f'shapes["{name}"] must have {ranks[name]} axes, as its example')
    return profiles


def with_shapes(examples: list[Example], shapes: Any) -> list[Example]:
    """Applies `shapes`, as `burnish.build` takes it. An axis varies over all the profiles."""
    profiles = checked_profiles(shapes, {item.name: item.tensor.dim() for item in examples})
    result = []
    for example in examples:
        ranges = [profile[example.name] for profile in profiles if example.name in profile]
        if ranges:
            low = tuple(map(min, zip(*(item.min for item in ranges), strict=True)))
            high = tuple(map(max, zip(*(item.max for item in ranges), strict=True)))
            tensor = resized(example.tensor, ranges[0].opt)
            example = replace(example, tensor=tensor, axes=_varying(low, high))
        result.append(example)
    return result


def _axis_of(dim: Any, where: str, size: int) -> Axis | None:
    if dim is None or (isinstance(dim, int) and dim == size):
        return None
    if not isinstance(dim, Dim | _DimHint):
        raise InputError(f"dynamic_shapes has {dim!r} for {where}; give a torch.export.Dim or None")
    low = 0 if dim.min is None else int(dim.min)
    high = UNBOUNDED if dim.max is None or dim.max >= UNBOUNDED - 1 else int(dim.max)
    if not low <= size <= high:
        raise InputError(f"the example has size {size} for {where}, outside the range of {dim}")
    if isinstance(dim, Dim):
        return None if low == high else Axis(low, high, named=dim)
    if dim.type is _DimHintType.STATIC or low == high:
        return None
    return Axis(low, high, may_be_fixed=dim.type is _DimHintType.AUTO)


def _leaf_specs(tree: Tree, spec: Any, name: str) -> Iterator[Any]:
    if tree.kind == "leaf":
        yield spec
        return
    if tree.kind == "constant":
        if spec is not None:
            raise InputError(f'"{name}" is not a tensor, so it cannot vary; pass it as a tensor')
        return
    if isinstance(spec, tuple | list) and len(spec) == len(tree.keys):
        spec = dict(zip(tree.keys, spec, strict=True))
    if spec is not None and not (isinstance(spec, Mapping) and spec.keys() <= set(tree.keys)):
        raise InputError(f'dynamic_shapes has {spec!r} for "{name}", which is {tree}')
    for key, child in zip(tree.keys, tree.children, strict=True):
        yield from _leaf_specs(child, (spec or {}).get(key), f"{name}.{key}")


def _specs_by_argument(specs: Any, signature: Signature, declared: inspect.Signature) -> Any:
    """torch.export treats *args and **kwargs as one argument each. Here they may be spread too."""
    names = list(signature.arguments)
    groups = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if isinstance(specs, tuple | list):
        if len(specs) not in (len(names), len(groups)):
            raise InputError(f"dynamic_shapes has {len(specs)} entries for the arguments {names}")
        return _specs_by_argument(
            dict(zip(names if len(specs) == len(names) else groups, specs, strict=True)),
            signature,
            declared,
        )
    spread: dict[str, Any] = {}
    for name, spec in check.by_name("dynamic_shapes", specs).items():
        kind = declared.parameters[name].kind if name in declared.parameters else None
        if kind is inspect.Parameter.VAR_POSITIONAL:
            spread |= {f"{name}.{i}": item for i, item in enumerate(spec or ())}
        elif kind is inspect.Parameter.VAR_KEYWORD:
            spread |= spec or {}
        else:
            spread[name] = spec
    for name, spec in spread.items():
        if name not in names and spec is not None:
            raise InputError(f'dynamic_shapes names "{name}", but the arguments are {names}')
    return spread


def with_dynamic_shapes(
    examples: list[Example], specs: Any, signature: Signature, declared: inspect.Signature
) -> list[Example]:
    """Applies `dynamic_shapes`, as torch.export takes it."""
    by_argument = _specs_by_argument(specs, signature, declared)
    leaf_specs = [
        spec
        for name, tree in signature.arguments.items()
        for spec in _leaf_specs(tree, by_argument.get(name), name)
    ]
    result = []
    for example, spec in zip(examples, leaf_specs, strict=True):
        shape, axes = example.tensor.shape, dict(example.axes)
        dims = dict(enumerate(spec)) if isinstance(spec, tuple | list) else spec or {}
        if not isinstance(dims, Mapping) or any(
            i not in range(-len(shape), len(shape)) for i in dims
        ):
            raise InputError(
                f'dynamic_shapes has {spec!r} for "{example.name}"; give a Dim for some of its '
                f"{len(shape)} axes, as in {{0: Dim.DYNAMIC}}"
            )
        for index, dim in dims.items():
            if axis := _axis_of(dim, f'axis {index} of "{example.name}"', shape[index]):
                axes[index % len(shape)] = axis
        result.append(replace(example, axes=axes))
    return result
