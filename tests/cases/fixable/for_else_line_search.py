"""A for loop over step sizes has continue, break and an else side."""

import torch
from torch import nn


class LineSearch(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.curvature = nn.Parameter(1 + 0.1 * torch.rand(width))

    def energy(self, x):
        return (self.curvature * x * x).sum()

    def forward(self, x, direction):
        start = self.energy(x)
        rejected = 0
        for step in (1.0, 0.5, 0.25):
            trial = x + step * direction
            if trial.abs().max() > 6:
                rejected += 1
                continue
            if self.energy(trial) < start:
                break
        else:
            trial, step = x, 0.0
        return trial * (1 + step) + rejected


def build() -> torch.nn.Module:
    return LineSearch().eval()


def calls() -> list[tuple]:
    x = torch.ones(2, 8)
    return [(x, -x), (x, -3 * x), (x, -7.5 * x), (x, x)]
