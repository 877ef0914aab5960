"""Scaling and squaring: one loop with no bound halves a matrix, and a second squares it as many times."""

import torch
from torch import nn


class MatrixExponential(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, generator):
        a = (generator - generator.T) * self.gain
        halvings = 0
        while a.norm() > 0.5:
            a = a / 2
            halvings += 1
        result = torch.eye(a.shape[0]) + a + a @ a / 2
        while halvings > 0:
            result = result @ result
            halvings -= 1
        return result


def build() -> torch.nn.Module:
    return MatrixExponential().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 4, 4) * scale,) for scale in (0.5, 0.01, 2.0)]
