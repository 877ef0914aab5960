"""A conditional expression gives a fixed number under a tracer, and reads it from the values otherwise."""

import torch
from torch import nn


class Rescaler(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def forward(self, x, mask):
        padded = False if torch.compiler.is_compiling() else (mask == 0).any()
        if padded:
            x = x * mask[:, None]
        if not torch.compiler.is_compiling():
            while x.abs().max() > 4:
                x = x / 2
        return self.dense(x)


def build() -> torch.nn.Module:
    return Rescaler().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 2, 8)
    return [(x, torch.tensor([1, 1])), (x, torch.tensor([1, 0])), (x * 9, torch.tensor([1, 1]))]
