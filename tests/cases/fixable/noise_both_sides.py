"""In training mode the sides draw different amounts of noise, one through a dropout submodule; more is drawn after."""

import torch
from torch import nn


class Augmenter(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.3))
        self.drop = nn.Dropout(0.1)

    def forward(self, x, strength):
        if strength > 0.5:
            x = self.block(x) + torch.empty_like(x).normal_(std=0.1)
        elif strength > 0:
            x = x * torch.bernoulli(torch.full((x.size(0), 1), 0.5))
        return self.drop(x)


def build() -> torch.nn.Module:
    return Augmenter().train()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 4, 8), torch.tensor(s)) for s in (0.9, 0.2, 0.0)]
