"""A loop rebuilds a table at twice its size until the input fits."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class RebuiltWaves(nn.Module):
    def __init__(self):
        super().__init__()
        self.rebuild(4)

    def rebuild(self, rows):
        self.rows = rows
        self.register_buffer("waves", torch.outer(torch.arange(rows).float(), torch.linspace(0, 1, 8)).cos())

    def forward(self, states):
        while states.shape[1] > self.rows:
            self.rebuild(self.rows * 2)
        return states * self.waves[: states.shape[1]].to(states.device)


def build() -> torch.nn.Module:
    return RebuiltWaves().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (3, 4, 19, 5)]
