"""A sinusoidal table doubles its capacity, in a loop, until the input fits."""

import math

import torch
from torch import nn

DYNAMIC_SHAPES = True


class DoublingPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.capacity = 4
        self.register_buffer("table", self.sinusoids(self.capacity), persistent=False)

    @staticmethod
    def sinusoids(rows):
        angles = torch.arange(rows).unsqueeze(1) * torch.exp(torch.arange(0, 8, 2) * (-math.log(100.0) / 8))
        table = torch.zeros(rows, 8)
        table[:, 0::2] = torch.sin(angles)
        table[:, 1::2] = torch.cos(angles)
        return table

    def forward(self, states):
        if states.size(1) > self.capacity:
            while self.capacity < states.size(1):
                self.capacity *= 2
            self.table = self.sinusoids(self.capacity).to(states.device)
        return states + self.table[: states.size(1)]


def build() -> torch.nn.Module:
    return DoublingPositions().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (3, 4, 11, 5, 20)]
