"""Views, and other operators that move elements to places that the shapes decide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from burnish._torch.aten.sizes import Size, plain
from burnish._torch.aten.table import Call, aten, converts, example_of, refuse_if, shape_of
from burnish._torch.aten.terms import END, Number, Term, concat, fixed, replaced


@converts(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.view_as)
@converts(aten.reshape, aten.reshape_as, aten._reshape_alias, aten.flatten, aten.unflatten)
@converts(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy, aten.ravel)
@converts(aten.atleast_1d.default, aten.atleast_2d.default, aten.atleast_3d.default)
def reshape(call: Call, x: Term, *_: Any) -> Term:
    return x.reshape(call.shape)


@converts(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(call: Call, x: Term, dtype: torch.dtype) -> Term:
    refuse_if(dtype.itemsize != x.dtype.itemsize, "it views elements as a type of another width")
    return call.emit("BitCast", x, to=dtype)


@converts(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def expand(call: Call, x: Term, *_: Any, implicit: bool = False) -> Term:
    return x.expand(call.shape)


@converts(aten.broadcast_tensors)
def broadcast(call: Call, tensors: Sequence[Term]) -> list[Term]:
    return [x.expand(call.shape) for x in tensors]


@converts(aten.meshgrid)
def meshgrid(call: Call, vectors: Sequence[Term], indexing: str = "ij") -> list[Term]:
    rank = len(vectors)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    return [x.along(axis, rank).expand(call.shape) for x, axis in zip(vectors, axes, strict=True)]


@converts(aten.permute, aten.permute_copy)
def permute(call: Call, x: Term, order: Sequence[int]) -> Term:
    return x.permute([x.axis(dim) for dim in order])


@converts(aten.transpose, aten.transpose_copy, aten.swapaxes, aten.swapdims)
@converts(aten.t, aten.t_copy, aten.mT, aten.mH, aten.adjoint, aten.matrix_H)
def transpose(call: Call, x: Term, first: int = -2, second: int = -1) -> Term:
    return x.swap(first, second)


@converts(aten.numpy_T)
def reverse_axes(call: Call, x: Term) -> Term:
    return x.permute(range(x.rank)[::-1])


@converts(aten.movedim, aten.moveaxis)
def move_axes(call: Call, x: Term, sources: Any, places: Any) -> Term:
    pairs = [(sources, places)] if isinstance(sources, int) else zip(sources, places, strict=True)
    moved = {x.axis(place): x.axis(source) for source, place in pairs}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return x.permute([moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


def _with_known_length(x: Term, axis: int) -> Term:
    """PyTorch may have proved that min(n, 512) is n. This tells the engine."""
    if isinstance(x.shape[axis], int) or not all(map(x.net.sizes.knows, x.shape)):
        return x
    return x.apply("Reshape", x.net.integers(x.shape), allowzero=1)


@converts(aten.slice, aten.slice_copy)
def slice_axis(call: Call, x: Term, dim: int, start: Any, end: Any, step: Any) -> Term:
    axis = x.axis(dim)
    start, end = 0 if start is None else start, END if end is None else end
    if start == 0 and end == END and step == 1:
        return x
    return _with_known_length(
        x.slice(axis, start, end, fixed("step", step), call.shape[axis]), axis
    )


def _from_front(index: Size, size: Size) -> Size:
    if isinstance(index, int):
        return index + size if index < 0 else index
    return (
        index if index.is_nonnegative else sympy.Piecewise((index + size, index < 0), (index, True))
    )


@converts(aten.narrow.default, aten.narrow_copy)
def narrow(call: Call, x: Term, dim: int, start: Size, length: Size) -> Term:
    return x.narrow(x.axis(dim), _from_front(start, x.shape[dim]), length)


@converts(aten.select, aten.select_copy)
def select(call: Call, x: Term, dim: int, index: Size) -> Term:
    return x.take(x.axis(dim), call.net.term(index, torch.int64))


@converts(aten.split, aten.split_copy, aten.unsafe_split, aten.chunk, aten.unsafe_chunk)
@converts(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
@converts(aten.tensor_split.sections)
def split(call: Call, x: Term, sizes: Any, dim: int) -> list[Term]:
    lengths = [shape_of(example)[dim] for example in call.examples]
    types = [(x.dtype, shape_of(example)) for example in call.examples]
    return call.net.emit_many("Split", [x, call.net.integers(lengths)], types, axis=dim)


@converts(aten.tensor_split.indices)
def split_at(call: Call, x: Term, cuts: Sequence[Size], dim: int) -> list[Term]:
    bounds = zip([0, *cuts], [*cuts, END], call.examples, strict=True)
    return [x.slice(x.axis(dim), a, b, 1, shape_of(example)[dim]) for a, b, example in bounds]


@converts(aten.unbind, aten.unbind_copy)
def unbind(call: Call, x: Term, dim: int) -> list[Term]:
    return [select(call, x, dim, index) for index in range(len(call.examples))]


@converts(aten.cat, aten.concat, aten.concatenate)
def concatenate(call: Call, tensors: Sequence[Term], dim: int) -> Term:
    # An empty vector may be joined to a tensor of any rank.
    parts = [x.to(call.dtype) for x in tensors if x.rank == len(call.shape)]
    return concat(parts, parts[0].axis(dim)).known_as(call.shape)


@converts(aten.stack)
def stack(call: Call, tensors: Sequence[Term], dim: int) -> Term:
    axis = dim % len(call.shape)
    return concat([x.to(call.dtype).unsqueeze(axis) for x in tensors], axis)


@converts(aten.repeat, aten.tile)
def tile(call: Call, x: Term, repeats: Sequence[Size]) -> Term:
    rank = len(call.shape)
    counts = call.net.integers([*[1] * (rank - len(repeats)), *repeats])
    return call.emit("Tile", x.with_rank(rank), counts)


def repeat_elements(x: Term, axis: int, times: Size) -> Term:
    spread = x.unsqueeze(axis + 1).expand(replaced(x.shape, axis, x.shape[axis], times))
    return spread.reshape(replaced(x.shape, axis, x.shape[axis] * times))


@converts(aten.repeat_interleave.self_int)
def repeat_interleave(call: Call, x: Term, times: Size, dim: int | None, **_: Any) -> Term:
    x = x.reshape([x.count]) if dim is None else x
    return repeat_elements(x, x.axis(dim or 0), times)


@converts(aten.flip)
def flip(call: Call, x: Term, dims: Sequence[int]) -> Term:
    for axis in map(x.axis, dims if x.rank else ()):
        x = x.slice(axis, -1, -END, -1, x.shape[axis])
    return x


@converts(aten.roll)
def roll(call: Call, x: Term, shifts: Sequence[Size], dims: Sequence[int]) -> Term:
    x = x if dims else x.reshape([x.count])
    for shift, axis in zip(shifts, map(x.axis, dims or [0]), strict=True):
        size = x.shape[axis]
        if isinstance(size, int) and isinstance(shift, int):
            cut = -shift % max(size, 1)
            x = concat([x.narrow(axis, cut, size - cut), x.narrow(axis, 0, cut)], axis)
        else:
            x = x.take(axis, (call.net.iota(size) - shift) % size)
    return x


@converts(aten.slice_scatter)
def replace_slice(
    call: Call, x: Term, part: Term, dim: int, start: Any, end: Any, step: Any
) -> Term:
    axis, part = x.axis(dim), part.to(x.dtype)
    size, length = x.shape[axis], part.shape[axis]
    if length == size:
        return part
    if step == 1 and all(isinstance(each, int) for each in (size, length, start or 0)):
        first = slice(start, None).indices(size)[0]
        after = x.narrow(axis, first + length, size - first - length)
        return concat([x.narrow(axis, 0, first), part, after], axis)
    end = END if end is None else end
    places = call.net.iota(size).slice(0, start or 0, end, fixed("step", step), length)
    return x.apply(
        "ScatterElements", places.along(axis, x.rank).expand(part.shape), part, axis=axis
    )


@converts(aten.select_scatter)
def replace_element(call: Call, x: Term, part: Term, dim: int, index: Size) -> Term:
    axis = x.axis(dim)
    chosen = call.net.iota(x.shape[axis]).equals(_from_front(index, x.shape[axis]))
    return x.fill(chosen.along(axis, x.rank), part.unsqueeze(axis))


def _pad(x: Term, amounts: Sequence[Size], mode: str, fill: Term | None = None) -> Term:
    """PyTorch lists both ends of each axis, from the last axis backwards."""
    if all(amount == 0 for amount in amounts):
        return x
    amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    before, after = amounts[-2::-2], amounts[::-2]
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    return x.net.emit(
        "Pad", [x, x.net.integers([*before, *after]), fill], x.dtype, shape, mode=mode
    )


@converts(aten.constant_pad_nd)
def pad_with(call: Call, x: Term, amounts: Sequence[Size], value: Number) -> Term:
    return _pad(x, amounts, "constant", call.net.term(value, x.dtype)).known_as(call.shape)


def _extend(call: Call, x: Term, amounts: Sequence[Size], mode: str) -> Term:
    """PyTorch crops after it has padded, and ONNX before."""
    crops = [min(amount, 0) if isinstance(amount, int) else 0 for amount in amounts]
    y = _pad(x, [amount - crop for amount, crop in zip(amounts, crops, strict=True)], mode)
    return _pad(y, crops, "constant").known_as(call.shape)


@converts(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflect(call: Call, x: Term, amounts: Sequence[Size]) -> Term:
    return _extend(call, x, amounts, "reflect")


@converts(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replicate(call: Call, x: Term, amounts: Sequence[Size]) -> Term:
    return _extend(call, x, amounts, "edge")


@converts(aten.pad)
def pad(call: Call, x: Term, amounts: Sequence[Size], mode: str, value: Number | None) -> Term:
    if mode == "constant":
        return pad_with(call, x, amounts, value or 0)
    if mode == "circular":
        return _pad(x, amounts, "wrap").known_as(call.shape)
    return reflect(call, x, amounts) if mode == "reflect" else replicate(call, x, amounts)


@converts(aten.triu)
def upper_triangle(call: Call, x: Term, diagonal: Size) -> Term:
    return x.apply("Trilu", call.net.term(diagonal, torch.int64), upper=1)


@converts(aten.tril)
def lower_triangle(call: Call, x: Term, diagonal: Size) -> Term:
    return x.apply("Trilu", call.net.term(diagonal, torch.int64), upper=0)


@converts(aten.diagonal.default, aten.diagonal_copy)
def diagonal(call: Call, x: Term, offset: int, first: int, second: int) -> Term:
    x = move_axes(call, x, [first, second], [-2, -1])
    *batch, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    places = call.net.iota(call.shape[-1]) * (columns + 1) + start
    return x.reshape([*batch, rows * columns]).take(len(batch), places)


@converts(aten.diagonal_scatter)
def replace_diagonal(call: Call, x: Term, part: Term, offset: int, *dims: int) -> Term:
    if part.count == 0:
        return x
    x = move_axes(call, x, dims, [-2, -1])
    rows, columns = call.net.iota(x.shape[-2]).unsqueeze(1), call.net.iota(x.shape[-1])
    spread = part.take(part.rank - 1, rows.minimum(columns).minimum(part.shape[-1] - 1))
    return move_axes(call, x.fill((columns - rows).equals(offset), spread), [-2, -1], dims)


@converts(aten.unfold, aten.unfold_copy)
def unfold(call: Call, x: Term, dim: int, size: Size, step: Size) -> Term:
    axis = x.axis(dim)
    count = call.shape[axis] if x.rank else 1
    places = call.net.iota(count).unsqueeze(1) * step + call.net.iota(size)
    return move_axes(call, x.with_rank(1).take(axis, places), axis + 1, -1)


@converts(aten.pixel_shuffle)
def pixel_shuffle(call: Call, x: Term, factor: int) -> Term:
    *batch, _, height, width = x.shape
    blocks = x.reshape([math.prod(batch), call.shape[-3], factor, factor, height, width])
    return blocks.permute([0, 1, 4, 2, 5, 3])


@converts(aten.pixel_unshuffle)
def pixel_unshuffle(call: Call, x: Term, factor: int) -> Term:
    height, width = call.shape[-2:]
    blocks = x.reshape([math.prod(x.shape[:-3]), x.shape[-3], height, factor, width, factor])
    return blocks.permute([0, 1, 3, 5, 2, 4])


@converts(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(call: Call, x: Term, groups: int) -> Term:
    channels = fixed("number of channels", x.shape[1])
    return x.reshape(replaced(x.shape, 1, fixed("groups", groups), channels // groups)).swap(1, 2)


@converts(aten.as_strided, aten.as_strided_copy)
def as_strided(call: Call, x: Term, shape: Sequence[Size], strides: Any, offset: Any) -> Term:
    """Reads the elements where the example's layout has them."""
    example = example_of(call.node.all_input_nodes[0])
    own = [plain(stride) for stride in example.stride()]
    start = 0 if offset is None else offset - plain(example.storage_offset())
    if tuple(shape) == x.shape and start == 0:
        changed = [size for size, a, b in zip(shape, own, strides, strict=True) if a != b]
        if all(size == 1 for size in changed):
            return x
    fixed("layout", [*x.shape, *own, *shape, *strides, start])
    order = sorted(range(x.rank), key=lambda axis: -own[axis])
    x = x.permute(order)
    dense = all(
        x.shape[i] == 1 or own[axis] == math.prod(x.shape[i + 1 :]) for i, axis in enumerate(order)
    )
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    refuse_if(not dense or start < 0 or last >= x.count, "it may read memory outside its input")
    places = call.net.constant(start, torch.int64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = places + call.net.iota(size).along(axis, len(shape)) * stride
    return x.reshape([x.count]).take(0, places)
