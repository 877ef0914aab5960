"""Layer drop in training mode, drawn with torch, sets a flag; the kept layers use dropout and fill a tuple."""

import torch
from torch import nn


class TrainingStack(nn.Module):
    def __init__(self, width=8, depth=3, layerdrop=0.5):
        super().__init__()
        self.layerdrop = layerdrop
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Dropout(0.2)) for _ in range(depth))

    def forward(self, hidden):
        seen = ()
        for layer in self.layers:
            to_drop = False
            if self.training:
                if torch.rand([]) < self.layerdrop:
                    to_drop = True
            if not to_drop:
                hidden = hidden + layer(hidden)
            seen += (hidden,)
        return hidden, seen


def build() -> torch.nn.Module:
    return TrainingStack().train()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 2, 8),) for i in range(2)]
