"""A name stays None unless a test holds, and `is not None` later undoes the change; a list grows on one side."""

import torch
from torch import nn


class Whitener(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def forward(self, x):
        stats = None
        losses = [x.square().mean()]
        if x.std() > 2:
            stats = (x.mean(), x.std())
            x = (x - stats[0]) / stats[1]
            losses.append(stats[1].log())
        y = self.dense(x)
        if stats is not None:
            mean, std = stats
            y = y * std + mean
        return y, sum(losses)


def build() -> torch.nn.Module:
    return Whitener().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 3, 8) * scale,) for scale in (0.5, 9.0, 0.0)]
