"""One side writes through a view and a slice of a tensor that a list also holds; the other side only aliases it."""

import torch
from torch import nn


class ViewEditor(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def forward(self, x):
        hidden = self.dense(x)
        taps = [hidden]
        head = hidden[:, :4]
        if x.sum() > 0:
            head.mul_(2)
            hidden[0] = 1.0
            out = hidden + 1
        else:
            out = hidden
        return out, taps[0], head


def build() -> torch.nn.Module:
    return ViewEditor().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 3, 8).abs() * sign,) for sign in (1, -1)]
