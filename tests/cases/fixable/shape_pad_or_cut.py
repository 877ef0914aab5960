"""The input is padded or cut to a fixed length, in an `elif` chain."""

import torch
import torch.nn.functional as F
from torch import nn

DYNAMIC_SHAPES = True


class FixedContext(nn.Module):
    def __init__(self, context=10):
        super().__init__()
        self.context = context
        self.over_time = nn.Linear(context, 3)

    def forward(self, states):
        length = states.size(1)
        if length < self.context:
            states = F.pad(states, (0, 0, 0, self.context - length))
        elif length > self.context:
            states = states[:, -self.context :]
        return self.over_time(states.transpose(1, 2))


def build() -> torch.nn.Module:
    return FixedContext().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (12, 10, 16, 7, 9)]
