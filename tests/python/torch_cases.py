"""Custom operators and a compile call that the tests of `burnish.compile` share."""

import torch
from torch import nn

import burnish

JOURNAL = []


@torch.library.custom_op("burnish_test::twist", mutates_args=())
def twist(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) * 2


twist.register_fake(lambda x: torch.empty_like(x))


@torch.library.custom_op("burnish_test::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("burnish_test::note", mutates_args=())
def note(x: torch.Tensor, label: str) -> None:
    JOURNAL.append(label)


note.register_fake(lambda x, label: None)
note.register_effect(torch.library.EffectType.ORDERED)


class Twist(nn.Module):
    def forward(self, x):
        return twist(x)


def mlp(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), *middle, nn.Linear(8, 3)).eval()


def rows(low, opt, high, width=4):
    return burnish.Input(min_shape=(low, width), opt_shape=(opt, width), max_shape=(high, width))


def quickly(module, example=None, **options):
    return burnish.compile(module, example, optimization_level=0, progress=False, **options)


def assert_same(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
