"""A module-level helper clamps half-precision overflow after each sublayer, once in place."""

import torch
from torch import nn


def clamp_overflow(hidden):
    if hidden.dtype != torch.float16:
        return hidden
    if torch.isinf(hidden).any() or torch.isnan(hidden).any():
        limit = torch.finfo(hidden.dtype).max - 1000
        return torch.clamp(hidden, min=-limit, max=limit)
    return hidden


class HalfLayer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.rand(width))

    def forward(self, hidden, update):
        hidden = clamp_overflow(hidden + update * self.gain)
        outputs = hidden + update
        if outputs.isinf().any():
            outputs.clamp_(-60000, 60000)
        return (outputs,) + (hidden,)


def build() -> torch.nn.Module:
    return HalfLayer().half().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    small = _randn(0, 2, 8).half()
    large = torch.full((2, 8), 65000.0).half()
    return [(small, small), (large, small * 4000), (large, small)]
