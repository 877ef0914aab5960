"""A dict caches a table by length and dtype; a tuple of statistics is captured once, under `getattr`."""

import torch
from torch import nn


class CachedBias(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)
        self._tables = {}

    def _table(self, length, dtype):
        key = (length, dtype)
        if key not in self._tables:
            self._tables[key] = torch.arange(length, dtype=dtype)[:, None].sin()
        return self._tables[key]

    def forward(self, x):
        if getattr(self, "_range", None) is None:
            self._range = x.detach().abs().max().item()
        return self.dense(x / self._range) + self._table(x.size(0), x.dtype)


def build() -> torch.nn.Module:
    return CachedBias().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 3, 8) * (i + 1),) for i in range(3)]
