"""NumPy attributes and Python containers are tested like tensors, beside one real tensor test in the same line."""

import numpy as np
import torch
from torch import nn


class Scheduled(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.frozen = np.zeros(3, dtype=bool).tolist()
        self.extras = {}
        self.dense = nn.Linear(width, width)
        self.adapter = None

    def forward(self, x, weights):
        if any(self.frozen) or self.extras:
            x = self.extras["norm"](x)
        if self.adapter and x.max() > 0:
            x = self.adapter(x)
        if weights.numel() and weights.size(0) == x.size(0) and weights.ne(1).any():
            x = x * weights.view(-1, 1) / weights.mean()
        return self.dense(x)


def build() -> torch.nn.Module:
    return Scheduled().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 8), torch.tensor(w)) for w in ([1.0, 1.0], [0.5, 2.0])]
