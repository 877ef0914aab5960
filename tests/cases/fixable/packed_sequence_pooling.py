"""Packed sequences are cut at offsets that come back through tolist(), and each is pooled by attention."""

import torch
from torch import nn


class PackedPooler(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, packed, offsets):
        edges = offsets.cpu().tolist()
        pooled = []
        for first, last in zip(edges[:-1], edges[1:], strict=True):
            piece = packed[first:last]
            pooled.append(self.score(piece).softmax(0).T @ piece / (last - first) ** 0.5)
        return torch.cat(pooled)


def build() -> torch.nn.Module:
    return PackedPooler().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 7, 8), torch.tensor(c)) for i, c in enumerate(([0, 2, 5, 7], [0, 5, 6, 7]))]
