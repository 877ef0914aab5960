"""Conditional expressions on values sit in a comprehension and a keyword argument, and `or` gives a default."""

import torch
import torch.nn.functional as F
from torch import nn


class Pyramid(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.head = nn.Linear(2 * width, 3)

    def forward(self, fine, coarse, temperature):
        levels = [f / f.norm() if f.norm() > 1 else f for f in (fine, coarse)]
        logits = self.head(torch.cat(levels, dim=-1)) / (temperature or 1.0)
        return F.leaky_relu(logits, negative_slope=0.5 if fine.min() < 0 else 0.1)


def build() -> torch.nn.Module:
    return Pyramid().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 2, 8)
    return [
        (x, x * 0.01, torch.tensor(0.5)),
        (x.abs() * 0.01, x, torch.tensor(0.0)),
        (x * 0, x * 0, torch.tensor(2.0)),
    ]
