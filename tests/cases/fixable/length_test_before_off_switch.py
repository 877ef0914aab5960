"""A length is compared with a limit before a switch that is off is read, so the branch is dead but the comparison pins
the export.
"""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class OptionalLongScaling(nn.Module):
    def __init__(self, width=8, trained_length=6, rescale_long=False):
        super().__init__()
        self.trained_length, self.rescale_long = trained_length, rescale_long
        self.query = nn.Linear(width, width)

    def forward(self, states):
        query = self.query(states)
        length = states.size(1)
        if length > self.trained_length and self.rescale_long and not self.training:
            query = query * 1.5
        return (query @ states.transpose(1, 2)).softmax(-1) @ states


def build() -> torch.nn.Module:
    return OptionalLongScaling().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(n, 2, n, 8),) for n in (4, 5, 11)]
