"""Under a tracer a default is assigned; otherwise a flag is read from the values and used further down."""

import torch
from torch import nn


class Normaliser(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def forward(self, x):
        if torch.compiler.is_compiling():
            is_raw = False
        else:
            is_raw = bool(x.max() > 5)
        has_gaps = not torch.compiler.is_compiling() and x.eq(0).any()
        if is_raw:
            x = x / 10
        if has_gaps:
            x = x + 1
        return self.dense(x)


def build() -> torch.nn.Module:
    return Normaliser().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 2, 8)
    return [(x,), (x * 20,), (x.relu(),)]
