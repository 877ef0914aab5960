"""A `match` statement on a value read from a tensor picks the layer, and one case has a guard."""

import torch
from torch import nn


class Staged(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, stage):
        match int(stage):
            case 0:
                x = self.first(x)
            case 1 | 2 if x.mean() > 0:
                x = self.second(x)
            case _:
                x = -x
        return x * self.first.bias


def build() -> torch.nn.Module:
    return Staged().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 2, 8).abs()
    return [(x, torch.tensor(0)), (x, torch.tensor(2)), (-x, torch.tensor(1)), (x, torch.tensor(5))]
