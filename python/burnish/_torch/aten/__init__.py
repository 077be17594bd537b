"""The table from ATen operators to `Network` calls."""

# Importing a family adds its rows.
from burnish._torch.aten import (  # noqa: F401
    activations,
    attention,
    control,
    creation,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resampling,
    scalars,
    vision,
    windows,
)
from burnish._torch.aten.convert import node_name, refusal, to_network
from burnish._torch.aten.preparation import prepare
from burnish._torch.aten.recurrent import TrueLstmShapes
from burnish._torch.aten.table import Call, converts
from burnish._torch.aten.terms import Term

__all__ = [
    "Call",
    "Term",
    "TrueLstmShapes",
    "converts",
    "node_name",
    "prepare",
    "refusal",
    "to_network",
]
