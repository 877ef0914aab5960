"""A flag buffer guards a data-dependent initialisation of the parameters, as in normalising flows."""

import torch
from torch import nn


class ActNorm(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(1, channels))
        self.scale = nn.Parameter(torch.ones(1, channels))
        self.register_buffer("initialized", torch.tensor(0, dtype=torch.uint8))

    def initialize(self, x):
        with torch.no_grad():
            self.loc.data.copy_(-x.mean(0, keepdim=True))
            self.scale.data.copy_(1 / (x.std(0, keepdim=True) + 1e-6))

    def forward(self, x):
        if self.initialized.item() == 0:
            self.initialize(x)
            self.initialized.fill_(1)
        return self.scale * (x + self.loc), self.scale.abs().log().sum()


def build() -> torch.nn.Module:
    return ActNorm()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 6, 4) * (i + 1) + i,) for i in range(3)]
