"""New weights for a compiled module, against a module that has them."""

import pytest
import torch
from torch import nn

import burnish
from torch_cases import Twist, assert_same, quickly, rows


class Adapted(nn.Module):
    """A layer with a LoRA that can be merged, and tensors that its state_dict lacks."""

    def __init__(self):
        super().__init__()
        self.base, self.twist = nn.Linear(4, 4), Twist()
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(4, 2))
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.gains = [torch.randn(4)]
        self.scale, self.merged = 0.5, False

    def merge(self):
        self.base.weight.data += self.scale * self.up.data @ self.down.data
        self.merged = True

    def forward(self, x):
        y = self.base(x) if self.merged else self.base(x) + self.scale * x @ self.down.T @ self.up.T
        return self.twist(y + self.shift) * self.gains[0]


class Uncapturable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Adapted()
        self.register_buffer("offset", torch.randn(4), persistent=False)

    def forward(self, x):
        return self.layer(torch.from_numpy(x.numpy().cumsum(1))) + self.offset


@pytest.mark.parametrize("kind", [Adapted, Uncapturable])
def test_a_module_brings_the_tensors_that_its_state_dict_lacks(kind):
    old, new, x = kind().eval(), kind().eval(), torch.randn(3, 4)
    wanted = old(x)
    fast = quickly(old, x, torch_executed_ops=["aten.mul"])
    fast.refit(new)
    assert_same(fast(x), new(x))
    assert_same(old(x), wanted)
    new.load_state_dict(old.state_dict())
    fast.load_state_dict(old.state_dict())
    assert_same(fast(x), new(x))


def test_a_module_whose_code_would_run_differently_is_refused():
    module, x = Adapted().eval(), torch.randn(3, 4)
    fast, wanted = quickly(module, x), module(x)
    module.merge()
    with pytest.raises(burnish.InputError, match='"merged" is true, but was compiled as false'):
        fast.refit(module)
    module = Adapted()
    module.gains = None
    with pytest.raises(burnish.InputError, match=r'has no tensor "gains\.0"'):
        fast.refit(module)
    assert_same(fast(x), wanted)


def test_a_loaded_module_is_refitted_and_saved_again(device, tmp_path):
    old, new, x = Adapted().eval(), Adapted().eval(), torch.randn(5, 4)
    old.merge()
    new.merge()
    burnish.save_model(quickly(old, rows(1, 2, 5), device=device), tmp_path / "old")
    loaded = burnish.load_model(tmp_path / "old")
    old.load_state_dict(Adapted().state_dict())
    loaded.refit(old.state_dict())
    assert_same(loaded(x), old(x))
    loaded.refit(new)
    assert not any(engine.stats.tactics_timed for engine in loaded.engines)
    burnish.save_model(loaded, tmp_path / "new")
    again = burnish.load_model(tmp_path / "new")
    again.refit(new.state_dict())
    assert_same((loaded(x), again(x[:1])), (new(x), new(x[:1])))
