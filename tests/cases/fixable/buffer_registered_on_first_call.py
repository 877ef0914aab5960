"""A Python flag makes the first call register a bias buffer; a second test would register a longer one. Shapes are
static.
"""

import torch
from torch import nn


def distance_bias(length):
    steps = torch.arange(length)
    return -0.25 * (steps[:, None] - steps).abs()


class LateBias(nn.Module):
    def __init__(self, width=8, capacity=8):
        super().__init__()
        self.key = nn.Linear(width, width)
        self.capacity, self.fresh = capacity, True

    def bias_for(self, like, length):
        if self.fresh:
            self.fresh = False
            self.register_buffer("bias", distance_bias(self.capacity).to(like), persistent=False)
        if length > self.capacity:
            self.capacity = length
            self.register_buffer("bias", distance_bias(self.capacity).to(like), persistent=False)
        return self.bias[:length, :length]

    def forward(self, states):
        scores = states @ self.key(states).transpose(1, 2) + self.bias_for(states, states.shape[1])
        return scores.softmax(-1) @ states


def build() -> torch.nn.Module:
    return LateBias().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(seed, 2, 5, 8),) for seed in range(3)]
