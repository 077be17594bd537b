"""Diffusers pipelines: each heavy component is recorded, compiled, and put into a new pipeline.

Importing this does not import diffusers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from burnish._errors import InputError

if TYPE_CHECKING:
    import torch

    from burnish._torch.options import CompileOptions
    from burnish._torch.pipelines.draft import Draft


def record(
    pipe: Any, prompts: Any, device: str | torch.device | None = None, **call_arguments: Any
) -> Draft:
    """Runs a twin of `pipe` on `device` for a few steps of each example."""
    from burnish._torch.pipelines.draft import Draft

    return Draft(pipe, prompts, device, call_arguments)


def compile_pipeline(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: CompileOptions,
    dynamic_shapes: object = None,
) -> Any:
    """`args` are the examples, and `kwargs` are arguments of the pipeline that they all share."""
    from burnish._torch.pipelines.draft import compile_all

    if dynamic_shapes is not None:
        raise InputError("a pipeline takes no dynamic_shapes: its batch and image size are dynamic")
    return compile_all(model, args, kwargs, options)
