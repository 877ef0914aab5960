"""A weight's `.data` is clamped, swapped for a rounded copy during one product, and put back."""

import torch
from torch import nn


class RoundedScale(nn.Module):
    def __init__(self, size=8):
        super().__init__()
        self.scale = nn.Parameter(2 * torch.randn(size))

    def forward(self, x):
        if x.mean() > 0:
            x = x * 2
        self.scale.data.clamp_(-1.5, 1.5)
        exact = self.scale.data
        self.scale.data = exact.round()
        rounded = x + self.scale
        self.scale.data = exact
        return rounded + self.scale


def build() -> torch.nn.Module:
    return RoundedScale().eval()


def calls() -> list[tuple]:
    return [(torch.randn(2, 8, generator=torch.Generator().manual_seed(i)) + i - 1,) for i in range(3)]
