"""Adaptive computation: a range loop collects states in a running sum and stops when every row has halted."""

import torch
from torch import nn


class Ponder(nn.Module):
    def __init__(self, width=8, max_steps=4):
        super().__init__()
        self.max_steps = max_steps
        self.cell = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, state, rate):
        halted = state.new_zeros(state.size(0))
        output = None
        for n in range(self.max_steps):  # noqa: B007
            state = self.cell(state)
            share = torch.minimum(rate, 1 - halted)
            halted += share
            output = state * share[:, None] if output is None else output + state * share[:, None]
            if (halted >= 0.99).all():
                break
        return output / (n + 1), state


def build() -> torch.nn.Module:
    return Ponder().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 8), torch.tensor(rate)) for rate in ([0.5, 0.6], [1.0, 1.0], [0.1, 0.9])]
