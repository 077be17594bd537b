"""Exports PyTorch models with either of PyTorch's exporters."""

import torch

EXPORTERS = ["script", "dynamo"]
IMAGE_AXES = {0: "batch"}
TEXT_AXES = {0: "batch", 1: "length"}


def as_tensors(inputs):
    return tuple(torch.from_numpy(value) for value in inputs.values())


def export(model, inputs, path, exporter, axes=None):
    """`model` takes `inputs` as *args. `axes` are dynamic in each, or a list has each one's own."""
    options = {}
    each = axes if isinstance(axes, list) else [axes] * len(inputs)
    if axes and exporter == "dynamo":
        options["dynamic_shapes"] = (tuple(each),)
    elif axes:
        options["dynamic_axes"] = dict(zip(inputs, each, strict=True))
    with torch.no_grad():
        torch.onnx.export(
            model.eval(),
            as_tensors(inputs),
            str(path),
            input_names=list(inputs),
            output_names=["output"],
            dynamo=exporter == "dynamo",
            verbose=False,
            **options,
        )
    return path
