"""A helper returns the trained grid of positions as it is, or resamples it for another image size."""

import torch
import torch.nn.functional as F
from torch import nn

DYNAMIC_SHAPES = True


class GridPositions(nn.Module):
    def __init__(self, grid=(4, 4)):
        super().__init__()
        self.grid = grid
        self.embed = nn.Conv2d(3, 8, 2, 2)
        self.positions = nn.Parameter(torch.randn(1, 1 + grid[0] * grid[1], 8))

    def positions_for(self, rows, columns):
        if (rows, columns) == self.grid:
            return self.positions
        first, rest = self.positions[:, :1], self.positions[:, 1:]
        rest = rest.reshape(1, *self.grid, 8).permute(0, 3, 1, 2)
        rest = F.interpolate(rest, size=(rows, columns), mode="bilinear", align_corners=False)
        return torch.cat([first, rest.flatten(2).transpose(1, 2)], dim=1)

    def forward(self, image):
        patches = self.embed(image)
        tokens = F.pad(patches.flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return tokens + self.positions_for(patches.shape[2], patches.shape[3])


def build() -> torch.nn.Module:
    return GridPositions().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    sizes = [(8, 8), (12, 8), (4, 16), (6, 6)]
    return [(torch.randn(2, 3, *size, generator=generator),) for size in sizes]
