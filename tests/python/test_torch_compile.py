"""Burnish as a backend of torch.compile."""

import copy
import importlib.metadata
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.backends import registry

import burnish
from burnish._torch import dynamo
from torch_cases import Twist, assert_same, mlp

OPTIONS = {"optimization_level": 0, "progress": False}


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The modules that the backend has compiled."""
    modules = []
    assemble = dynamo.assemble

    def spy(*args, **kwargs):
        modules.append(assemble(*args, **kwargs))
        return modules[-1]

    monkeypatch.setattr(dynamo, "assemble", spy)
    torch.compiler.reset()
    return modules


def compiled(module, options=None, **keywords):
    return torch.compile(module, backend="burnish", options=OPTIONS | (options or {}), **keywords)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4))
        self.scale = 0.5
        self.layers[1].running_mean.normal_()

    def forward(self, x):
        return self.layers(x) * self.scale


def test_each_instance_runs_its_own_weights_and_follows_their_changes(device, built):
    first, second = Block().to(device).eval(), Block().to(device).eval()
    x = torch.randn(3, 4, device=device)
    fast = [compiled(first), compiled(second)]
    for _ in range(2):
        assert_same((fast[0](x), fast[1](x)), (first(x), second(x)))
    (only,) = built
    assert len(only.engines[0].inputs) == 1
    first.load_state_dict(second.state_dict())
    assert_same(fast[0](x), second(x))
    second.layers[0].bias = nn.Parameter(torch.randn(4, device=device))
    assert_same(fast[1](x), second(x))


def test_graph_breaks_and_leftovers(device, built):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(Twist())

        def forward(self, x):
            y = self.body(x)
            return y.sin() if y.sum() > 0 else y.cos()

    module, x = Broken().to(device), torch.randn(3, 4, device=device)
    assert_same(compiled(module)(x), module(x))
    assert len(built) == 2
    assert [item.module for item in built[0].report.left] == ["body.2"]


def test_dynamic_sizes_integers_and_floats(device, built):
    module = Block().to(device).eval()

    def function(x, step):
        return module(x).reshape(x.shape[0] * 2, 2) + step

    fast = compiled(function, dynamic=True)
    for count, step in ((3, 5), (7, 9), (20, 2)):
        x = torch.randn(count, 4, device=device)
        assert_same(fast(x, step), function(x, step))
    (only,) = built
    assert only.report.left == ()
    module.scale = 3.0
    for count, step in ((3, 5), (1, 5), (3, -4)):
        x = torch.randn(count, 4, device=device)
        assert_same(fast(x, step), function(x, step))


def test_buffers_are_updated_in_the_users_module(device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            self.count += 1
            return x * self.count

    module = Counter().to(device)
    twin, fast, x = copy.deepcopy(module), compiled(module), torch.randn(4, device=device)
    for _ in range(3):
        assert_same((fast(x), module.count), (twin(x), twin.count))


def test_options(built):
    module, x = mlp(Twist()), torch.randn(2, 4)
    with pytest.raises(Exception, match='did you mean "precision"'):
        compiled(module, {"precison": "fp16"})(x)
    with pytest.raises(burnish.UnsupportedError, match="twist"):
        compiled(module, {"require_full_compilation": True})(x)
    options = {"enabled_precisions": {torch.half}, "layer_precisions": {"3": "fp32"}}
    assert_same(
        burnish.compile(module, ir="torch_compile", **options, **OPTIONS)(x), module(x), 5e-3
    )
    assert [engine.layers()[-1].dtype for engine in built[0].engines] == ["float16", "float32"]


def test_it_is_registered_when_imported_second(monkeypatch):
    """The other tests have the other order, since conftest.py imports burnish first."""
    for table in ("_BACKENDS", "_COMPILER_FNS"):
        monkeypatch.setattr(registry, table, {})
    importlib.reload(burnish)
    assert registry.lookup_backend("burnish").__module__ == "burnish._dynamo_backend"


def test_the_entry_point_needs_no_import():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="burnish"):
        pytest.skip("the package is not installed")
    code = "import torch._dynamo as d; assert d.lookup_backend('burnish').__name__ == 'backend'"
    subprocess.run([sys.executable, "-c", code], check=True)
