"""A `while True` loop leaves by a break on the error or on its count of rounds."""

import torch
from torch import nn


class Sinkhorn(nn.Module):
    def __init__(self, width=4, tolerance=1e-2):
        super().__init__()
        self.tolerance = tolerance
        self.sharpness = nn.Parameter(torch.ones(width))

    def forward(self, cost):
        plan = torch.exp(-cost * self.sharpness)
        rounds = 0
        while True:
            previous = plan
            plan = plan / plan.sum(dim=0, keepdim=True)
            plan = plan / plan.sum(dim=1, keepdim=True)
            rounds += 1
            if (plan - previous).abs().max() < self.tolerance or rounds >= 6:
                break
        return plan * rounds


def build() -> torch.nn.Module:
    return Sinkhorn().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 4, 4) * scale,) for scale in (1.0, 0.001, 6.0)]
