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
from burnish._torch.aten.convert import OPSET, add_graph, node_name, refusal
from burnish._torch.aten.preparation import prepare
from burnish._torch.aten.recurrent import TrueLstmShapes
from burnish._torch.aten.table import Call, converts
from burnish._torch.aten.terms import Term

__all__ = [
    "OPSET",
    "Call",
    "Term",
    "TrueLstmShapes",
    "add_graph",
    "converts",
    "node_name",
    "prepare",
    "refusal",
]
