"""The precisions that a search can try."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """`width` is the bytes of a stored weight, and `bits` those that a product reads of it.

    `rounding` is the most that the default metric shows between two right implementations of a
    deep network in this precision. An FP32 original may use TF32 on a GPU.
    """

    name: str
    width: int
    bits: int
    rounding: float
    needs_gpu: bool = False


FP64 = Precision("fp64", 8, 64, 0.01)
FP32 = Precision("fp32", 4, 32, 0.01)
TF32 = Precision("tf32", 4, 19, 0.01, needs_gpu=True)
BF16 = Precision("bf16", 2, 16, 0.15)
FP16 = Precision("fp16", 2, 16, 0.03)

# The likeliest winner is last, since any other has to be built again.
_TARGETS = (FP32, TF32, BF16, FP16)

BY_DTYPE = {"float64": FP64, "float32": FP32, "bfloat16": BF16, "float16": FP16}


def below(own: Precision) -> list[Precision]:
    return [precision for precision in _TARGETS if precision.bits < own.bits]
