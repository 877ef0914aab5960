"""A batch norm in training mode runs on one side only, after a square root that the other side's input would break."""

import torch
from torch import nn


class GuardedNorm(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.norm = nn.BatchNorm1d(width)
        self.register_buffer("level", torch.ones(()))

    def forward(self, power):
        power = power * self.gain
        earlier_mean = self.norm.running_mean.clone()
        if (power > 0).all():
            self.level = 0.5 * self.level + 0.5 * power.detach().log().mean()
            power = self.norm(power.sqrt())
        return power + self.level + earlier_mean


def build() -> torch.nn.Module:
    return GuardedNorm().train()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 5, 4)
    return [(x.abs() + 0.1,), (x,), (x.abs() + 2,), (x * 0,)]
