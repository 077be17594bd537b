"""Runs a PyTorch function through the ATen table alone, to compare it with eager PyTorch."""

import json

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map

import burnish
from burnish._torch import archive, aten, blueprint

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, dynamic=None, **options):
    shapes = dynamic and (tuple(dynamic),)
    with aten.TrueLstmShapes():
        return torch.export.export(
            Function(function), tuple(inputs), dynamic_shapes=shapes, **options
        )


def refusals(program):
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    return {str(node.target): reason for node in calls if (reason := aten.refusal(node))}


def network_of(graph, constants):
    """By way of a stored blueprint, as a loaded module's refit makes it."""
    _, recorded = blueprint.convert(graph, constants)
    steps = archive._decode(json.loads(json.dumps(archive._encode(recorded.steps))))
    return blueprint.Blueprint(recorded.opset, steps).network(constants)


class Converted:
    """An exported program as an engine, called with the flat inputs."""

    def __init__(self, program, device="cpu", **options):
        self.program = aten.prepare(program)
        assert refusals(self.program) == {}
        held = {**self.program.state_dict, **self.program.constants}
        specs = self.program.graph_signature.input_specs
        self.names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
        constants = {spec.arg.name: held[spec.target] for spec in specs if spec.target}
        network = network_of(self.program.graph_module, constants)
        self.engine = burnish.build(
            network, device=device, optimization_level=0, progress=False, **options
        )

    def __call__(self, *inputs):
        outputs = self.engine.run(dict(zip(self.names, tree_leaves(inputs), strict=True)))
        specs = enumerate(self.program.graph_signature.output_specs)
        return [outputs[f"output{i}"] for i, spec in specs if spec.kind == OutputKind.USER_OUTPUT]

    def reads_sizes(self, folder):
        """Whether some size is no formula, and is read during the run."""
        self.engine.save(folder / "engine")
        return b"read_size" in (folder / "engine").read_bytes()

    def check(self, function, *inputs, tolerance=None):
        with torch.no_grad():
            expected = tree_leaves(function(*tree_map(torch.clone, inputs)))
        nodes = self.program.graph.output_node().args[0][-len(expected) :]
        assert_all_close(self(*inputs), expected, nodes, tolerance)


def assert_all_close(results, expected, names, tolerance=None):
    wrong = []
    for name, result, wanted in zip(names, results, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            wanted = torch.tensor(wanted, dtype=torch.float64 if type(wanted) is float else None)
        most = tolerance or TOLERANCES.get(wanted.dtype, 0)
        try:
            torch.testing.assert_close(
                torch.as_tensor(result).cpu(), wanted, rtol=most, atol=most, equal_nan=True
            )
        except AssertionError as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


def check(function, *inputs, device="cpu", tolerance=None):
    converted = Converted(export(function, inputs), device)
    converted.check(function, *inputs, tolerance=tolerance)
    return converted
