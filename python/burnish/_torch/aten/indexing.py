"""Reading and writing at places that other tensors give."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from burnish._torch.aten.pointwise import promoted
from burnish._torch.aten.sizes import Size
from burnish._torch.aten.table import Call, aten, converts, refuse_if
from burnish._torch.aten.terms import Operand, Shape, Term, broadcast_shapes, concat, replaced

_MASKS = (torch.bool, torch.uint8)
# Each value is compared with every boundary, so beyond this PyTorch's bisection is the faster.
_MOST_BOUNDARIES = 1024
_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "add",
}


@converts(aten.embedding)
def embedding(call: Call, table: Term, indices: Term, *_: Any) -> Term:
    return table.take(0, indices)


@converts(aten.index_select)
def index_select(call: Call, x: Term, dim: int, indices: Term) -> Term:
    return x.with_rank(1).take(x.axis(dim), indices)


@converts(aten.gather)
def gather(call: Call, x: Term, dim: int, indices: Term, sparse_grad: bool = False) -> Term:
    if indices.count == 0:
        return call.net.full(call.shape, 0, x.dtype)
    indices = indices.with_rank(1)
    inputs = [x.with_rank(1), indices]
    return call.net.emit("GatherElements", inputs, x.dtype, indices.shape, axis=x.axis(dim))


def _true_places(mask: Term) -> Term:
    """[rank, count]."""
    count = sympy.Dummy("count", integer=True, nonnegative=True)
    places = mask.net.emit("NonZero", [mask], torch.int64, [mask.rank, count])
    mask.net.sizes.learn_shape(places)
    return places


def _rows(matrix: Term) -> list[Term]:
    return [matrix.take(0, matrix.net.constant(i, torch.int64)) for i in range(matrix.shape[0])]


@converts(aten.nonzero)
def nonzero(call: Call, x: Term) -> Term:
    return _true_places(x.with_rank(1)).narrow(0, 0, x.rank).swap(0, 1).known_as(call.shape)


@converts(aten.nonzero_numpy, aten.where.default)
def nonzero_by_axis(call: Call, x: Term) -> list[Term]:
    return [row.known_as(call.shape) for row in _rows(_true_places(x.with_rank(1)))]


@converts(aten.masked_select)
def masked_select(call: Call, x: Term, mask: Term) -> Term:
    shape = broadcast_shapes(x.shape, mask.shape)
    x, mask = x.expand(shape), mask.expand(shape)
    return call.emit("Compress", x.reshape([x.count]), mask.reshape([x.count]))


@converts(aten.masked_scatter)
def masked_scatter(call: Call, x: Term, mask: Term, source: Term) -> Term:
    if source.count == 0:
        return x.expand(call.shape)
    mask = mask.expand(call.shape)
    flags = mask.reshape([mask.count]).to(torch.int64)
    before = (flags.apply("CumSum", call.net.constant(0, torch.int64)) - 1).maximum(0)
    return x.fill(mask, source.reshape([source.count]).take(0, before.reshape(call.shape)))


@dataclasses.dataclass
class _Selection:
    """Advanced indexing: integer tensors by the axis that each one indexes."""

    indices: dict[int, Term]
    rank: int

    @classmethod
    def of(cls, x: Term, given: Sequence[Term | None]) -> _Selection:
        flat: list[Term | None] = []
        for index in given:
            if index is not None and index.dtype in _MASKS:
                refuse_if(not index.rank, "a mask without axes is not implemented")
                flat += _rows(_true_places(index))
            else:
                flat.append(index and index.to(torch.int64))
        return cls({axis: index for axis, index in enumerate(flat) if index}, x.rank)

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(*(index.shape for index in self.indices.values()))

    @property
    def order(self) -> list[int]:
        """The indexed axes, then the others."""
        return [*self.indices, *(axis for axis in range(self.rank) if axis not in self.indices)]

    @property
    def place(self) -> int:
        """Where the indices' axes are in the result: first, unless the indexed ones adjoin."""
        first, last = min(self.indices), max(self.indices)
        return first if last - first + 1 == len(self.indices) else 0

    def result_order(self) -> list[int]:
        """For each axis of the result, its position when the indices' axes come first."""
        own = len(self.shape)
        others = range(own, own + self.rank - len(self.indices))
        return [*others[: self.place], *range(own), *others[self.place :]]

    def tuples(self) -> Term:
        rank = len(self.shape)
        return concat([i.expand(self.shape).unsqueeze(rank) for i in self.indices.values()], rank)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Term, given: Sequence[Term | None]) -> Term:
    chosen = _Selection.of(x, given)
    if len(chosen.indices) == 1:
        return x.take(*chosen.indices.popitem()).known_as(call.shape)
    x = x.permute(chosen.order)
    shape = chosen.shape + x.shape[len(chosen.indices) :]
    picked = call.net.emit("GatherND", [x, chosen.tuples()], x.dtype, shape)
    return picked.permute(chosen.result_order()).known_as(call.shape)


def _fitted(values: Term, shape: Shape) -> Term:
    """Assignment ignores surplus leading axes of size 1."""
    return values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)


@converts(aten.index_put.default, aten._unsafe_index_put)
def index_put(call: Call, x: Term, given: Sequence[Any], values: Term, accumulate: bool) -> Term:
    values = values.to(x.dtype)
    *skipped, mask = given
    if not any(skipped) and mask and mask.dtype in _MASKS and values.count == 1:
        spread = mask.shape + (1,) * (x.rank - len(skipped) - mask.rank)
        value = values.reshape([])
        return x.fill(mask.to(torch.bool).reshape(spread), x + value if accumulate else value)
    chosen = _Selection.of(x, given)
    reduction = "add" if accumulate else "none"
    if len(chosen.indices) == 1:
        axis, indices = chosen.indices.popitem()
        values = _fitted(values, replaced(x.shape, axis, *indices.shape))
        return _put_along(x, axis, indices, values, reduction)
    x = x.permute(chosen.order)
    shape, order = chosen.shape + x.shape[len(chosen.indices) :], chosen.result_order()
    values = _fitted(values, tuple(shape[axis] for axis in order)).permute(_inverse(order))
    return _scatter("ScatterND", x, chosen.tuples(), values, reduction).permute(
        _inverse(chosen.order)
    )


def _scatter(op: str, x: Term, indices: Term, values: Term, reduction: str, **axis: int) -> Term:
    if x.dtype == torch.bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return x.apply(op, indices.to(torch.int64), values, reduction=reduction, **axis)


def _put_along(x: Term, axis: int, indices: Term, values: Term, reduction: str) -> Term:
    """Writes whole slices. `x` is not transposed, so the engine can update it in place."""
    x = x.with_rank(1)
    shape = replaced(x.shape, axis, indices.count)
    values = values.reshape(shape) if values.rank else values.expand(shape)
    places = indices.along(axis, x.rank).expand(shape)
    return _scatter("ScatterElements", x, places, values, reduction, axis=axis)


@converts(aten.index_copy, aten.index_fill)
def index_copy(call: Call, x: Term, dim: int, indices: Term, values: Operand) -> Term:
    return _put_along(x, x.axis(dim), indices, call.net.term(values, x.dtype), "none")


@converts(aten.index_add)
def index_add(call: Call, x: Term, dim: int, indices: Term, values: Term, alpha: Any = 1) -> Term:
    return _put_along(x, x.axis(dim), indices, values * alpha, "add")


@converts(aten.scatter)
def scatter(
    call: Call, x: Term, dim: int, indices: Term, source: Operand, reduce: str | None = None
) -> Term:
    if indices.count == 0:
        return x
    x, indices, values = x.with_rank(1), indices.with_rank(1), call.net.term(source, x.dtype)
    for axis in range(values.rank):
        values = values.narrow(axis, 0, indices.shape[axis])
    reduction = _REDUCTIONS[reduce] if reduce else "none"
    values = values.expand(indices.shape)
    return _scatter("ScatterElements", x, indices, values, reduction, axis=x.axis(dim))


@converts(aten.scatter_add)
def scatter_add(call: Call, x: Term, dim: int, indices: Term, source: Term) -> Term:
    return scatter(call, x, dim, indices, source, "sum")


@converts(aten.scatter_reduce)
def scatter_reduce(
    call: Call, x: Term, dim: int, indices: Term, source: Term, kind: str, include_self: bool = True
) -> Term:
    if not include_self:
        # Any one of a place's updates is neutral for a maximum or a minimum.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(kind, source)
        x = scatter(call, x, dim, indices, neutral)
    total = scatter(call, x, dim, indices, source, kind)
    if kind != "mean":
        return total
    counts = call.net.full(x.shape, int(include_self), torch.int64)
    counts = scatter(call, counts, dim, indices, 1, "sum").maximum(1)
    return total / counts if x.dtype.is_floating_point else (total - total % counts) / counts


def _count_before(boundaries: Term, x: Term, right: bool) -> Term:
    """Takes [..., n] and [..., m]. A NaN comes after every boundary."""
    dtype = promoted(boundaries, x)
    rows, x = boundaries.to(dtype).unsqueeze(boundaries.rank - 1), x.to(dtype).unsqueeze(x.rank)
    before = ~(rows > x if right else rows >= x)
    return before.to(torch.int64).reduce("Sum", [before.rank - 1])


@converts(aten.searchsorted.Tensor)
def search_sorted(call: Call, boundaries: Term, x: Term, **options: Any) -> Term:
    refuse_if(options.get("sorter"), "a sorter is not implemented")
    size = boundaries.shape[-1]
    refuse_if(
        isinstance(size, int) and size > _MOST_BOUNDARIES,
        f"it has more than {_MOST_BOUNDARIES} boundaries",
    )
    return _count_before(boundaries, x, options.get("right") or options.get("side") == "right")


@converts(aten.bucketize.Tensor)
def bucketize(call: Call, x: Term, boundaries: Term, **options: Any) -> Term:
    return search_sorted(call, boundaries, x, **options)


@converts(aten.isin.Tensor_Tensor)
def is_in(call: Call, x: Term, members: Term, invert: bool = False, **_: Any) -> Term:
    dtype = promoted(x, members)
    pairs = x.to(dtype).unsqueeze(x.rank).equals(members.to(dtype).reshape([members.count]))
    found = pairs.reduce("Max", [x.rank])
    return ~found if invert else found


def _runs(starts: Term, length: Size) -> Term:
    """For each position, the last of the runs that begin at `starts` to have begun."""
    net, one = starts.net, starts.net.full(starts.shape, 1, torch.int64)
    begun = _scatter("ScatterElements", net.full([length + 1], 0, torch.int64), starts, one, "add")
    return begun.narrow(0, 0, length).apply("CumSum", net.constant(0, torch.int64)) - 1


@converts(aten.repeat_interleave.Tensor)
def repeated_positions(call: Call, counts: Term, output_size: Any = None) -> Term:
    counts = counts.to(torch.int64).with_rank(1)
    call.net.sizes.learn(call.shape[0], lambda: counts.reduce("Sum", [0]).reshape([]))
    ends = counts.apply("CumSum", call.net.constant(0, torch.int64))
    return _runs(ends - counts, call.shape[0])


@converts(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(call: Call, table: Term, indices: Term, offsets: Term, *options: Any) -> Term:
    _, mode, _, weights, _, padding = (*options, None)[:6]
    net, bags = call.net, call.shape[0]
    rows = table.take(0, indices).widen()
    rows = rows * weights.unsqueeze(1) if weights else rows
    # One more bag takes the padding, and whatever lies after a closing offset.
    owners = _runs(offsets, indices.shape[0])
    # The inner operators take -1 for no padding, and the public one for the last row.
    if padding is not None and (padding >= 0 or call.node.target is aten.embedding_bag.padding_idx):
        owners = owners.fill(indices.equals(padding % table.shape[0]), bags)
    counts = _put_along(net.full([bags + 1], 0, torch.int64), 0, owners, owners.operand(1), "add")
    start = net.full((bags + 1, table.shape[1]), -math.inf if mode == 2 else 0, rows.dtype)
    totals = _put_along(start, 0, owners, rows, "max" if mode == 2 else "add")
    totals = totals / counts.unsqueeze(1) if mode == 1 else totals
    return totals.where(counts.unsqueeze(1) > 0, 0).narrow(0, 0, bags)
