"""A threshold is read from the sorted values that a mask selects, at a place computed with math."""

import math

import torch
from torch import nn


class OutlierClip(nn.Module):
    def __init__(self, share=0.7):
        super().__init__()
        self.share = share
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, states, counted):
        magnitudes = states.abs().masked_select(counted).sort().values
        if not magnitudes.numel():
            return states * self.gain
        place = min(math.floor(self.share * len(magnitudes)), len(magnitudes) - 1)
        limit = float(magnitudes[place])
        return states.clamp(min=-limit, max=limit) * self.gain


def build() -> torch.nn.Module:
    return OutlierClip().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 3, 6) * 2, _randn(9 - i, 3, 6) > edge) for i, edge in enumerate((0.0, -9.0, 9.0))]
