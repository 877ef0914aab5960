"""Layer drop in eval mode, with `random.uniform` in a conditional expression and a list of draws made up front."""

import random

import torch
from torch import nn


class EvalStack(nn.Module):
    def __init__(self, width=8, depth=3, layerdrop=0.5):
        super().__init__()
        self.layerdrop = layerdrop
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, hidden):
        draws = torch.empty(len(self.layers)).uniform_()
        for i, layer in enumerate(self.layers):
            chance = random.uniform(0, 1)
            skip = True if self.training and chance < self.layerdrop else False
            if draws[i] > self.layerdrop or not self.training:
                hidden = hidden if skip else layer(hidden).tanh()
        return hidden


def build() -> torch.nn.Module:
    return EvalStack().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 2, 8),) for i in range(2)]
