"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from burnish._torch.aten.table import Call, aten, converts
from burnish._torch.aten.terms import Number, Term


@converts(aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot)
def matmul(call: Call, a: Term, b: Term, *_: Any) -> Term:
    """Under autocast the operands have another type than the result."""
    return call.emit("MatMul", a.to(call.dtype), b.to(call.dtype))


@converts(aten.linear)
def linear(call: Call, x: Term, weight: Term, bias: Term | None) -> Term:
    shape = x.shape[:-1] + weight.shape[:-1]
    inputs = [x.to(call.dtype), weight.to(call.dtype).swap(-1, -2)]
    y = call.net.emit("MatMul", inputs, call.dtype, shape)
    return y if bias is None else y + bias.to(y.dtype)


@converts(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def add_product(call: Call, x: Term, a: Term, b: Term, beta: Number = 1, alpha: Number = 1) -> Term:
    """With a beta of 0, not even a NaN in `x` counts."""
    y = matmul(call, a, b) * alpha
    return y if beta == 0 else y + x.to(y.dtype) * beta


@converts(aten.outer, aten.ger)
def outer(call: Call, a: Term, b: Term) -> Term:
    return a.to(call.dtype).unsqueeze(1) * b.to(call.dtype)


@converts(aten.einsum)
def einsum(call: Call, equation: str, operands: Sequence[Term], path: Any = None) -> Term:
    inputs = [x.to(call.dtype) for x in operands]
    return call.emit("Einsum", *inputs, equation=equation.replace(" ", ""))


@converts(aten.addbmm.default)
def add_products(call: Call, x: Term, a: Term, b: Term, **factors: Number) -> Term:
    depth = b.shape[0] * b.shape[1]
    rows, columns = a.swap(0, 1).reshape((a.shape[1], depth)), b.reshape((depth, b.shape[2]))
    return add_product(call, x, rows, columns, **factors)
