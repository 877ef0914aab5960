"""A Python flag marks the first call, whose input stays as a reference; a counter and a smoothed value move on."""

import torch
from torch import nn


class DriftMeter(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)
        self._primed = False
        self.calls = 0
        self.smoothed = None

    def forward(self, x):
        summary = x.detach().mean(0)
        if not self._primed:
            self.reference = summary
            self._primed = True
        self.smoothed = summary if self.smoothed is None else 0.9 * self.smoothed + 0.1 * summary
        self.calls += 1
        return self.dense(x - self.reference) + self.smoothed / self.calls


def build() -> torch.nn.Module:
    return DriftMeter().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 3, 8) + i,) for i in range(4)]
