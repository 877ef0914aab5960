"""A submodule keeps its biases in a plain attribute that starts as `None`, and its caller slices them."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class Distances(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached = None
        self.built_for = 0

    def forward(self, length, device):
        if self.cached is None or length > self.built_for:
            self.built_for = max(length, 2 * self.built_for, 8)
            steps = torch.arange(self.built_for, device=device)
            self.cached = -0.25 * (steps[:, None] - steps[None, :]).abs()
        return self.cached


class BiasedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.distances = Distances()

    def forward(self, states):
        length = states.shape[1]
        bias = self.distances(length, states.device)[:length, :length]
        return (states @ states.transpose(1, 2) + bias).softmax(-1) @ states


def build() -> torch.nn.Module:
    return BiasedAttention().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (5, 8, 11, 4, 30)]
