"""Elements inside an interval are picked by a mask, checked, transformed and written back, at several lengths. For
ONNX.
"""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class InsideOnly(nn.Module):
    def __init__(self, bound=1.0):
        super().__init__()
        self.bound = bound
        self.gain = nn.Parameter(torch.tensor(0.7))

    def bend(self, picked):
        room = self.bound**2 - picked**2
        assert (room >= 0).all()
        return picked * room.sqrt() * self.gain

    def forward(self, values):
        inside = values.abs() <= self.bound
        result = torch.zeros_like(values)
        result[~inside] = values[~inside]
        result[inside] = self.bend(values[inside])
        return result


def build() -> torch.nn.Module:
    return InsideOnly().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(n, 2, n),) for n in (5, 9)]
