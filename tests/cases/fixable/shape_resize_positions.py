"""Position embeddings are interpolated for a long input, and sliced for a short one."""

import torch
import torch.nn.functional as F
from torch import nn

DYNAMIC_SHAPES = True


class StretchedPositions(nn.Module):
    def __init__(self, trained=10):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, trained, 8))
        self.norm = nn.LayerNorm(8)

    def forward(self, states):
        length = states.shape[1]
        if length <= self.positions.shape[1]:
            states = states + self.positions[:, :length]
        else:
            stretched = F.interpolate(self.positions.transpose(1, 2), size=length, mode="linear")
            states = states + stretched.transpose(1, 2)
        return self.norm(states)


def build() -> torch.nn.Module:
    return StretchedPositions().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (10, 12, 7, 16)]
