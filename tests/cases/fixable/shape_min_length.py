"""`min` bounds the length by that of a table, and later positions share its last row."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class ClippedPositions(nn.Module):
    def __init__(self, limit=10):
        super().__init__()
        self.limit = limit
        self.positions = nn.Parameter(torch.randn(limit, 8))

    def forward(self, states):
        length = states.shape[1]
        known = min(length, self.limit)
        positions = self.positions[:known]
        if length > known:
            positions = torch.cat([positions, positions[-1:].expand(length - known, -1)])
        return states + positions


def build() -> torch.nn.Module:
    return ClippedPositions().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (7, 10, 11, 16, 9)]
