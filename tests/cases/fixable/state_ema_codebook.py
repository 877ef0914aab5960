"""A submodule, called on one side only, updates its buffers in place from a matrix product and assigns `.data`."""

import torch
from torch import nn


class Codebook(nn.Module):
    def __init__(self, size, width):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(size, width), requires_grad=False)
        self.register_buffer("usage", torch.ones(size))

    def forward(self, x):
        weights = (x.detach() @ self.codes.T).softmax(-1)
        self.usage.mul_(0.9).add_(weights.sum(0), alpha=0.1)
        self.codes.data = 0.5 * self.codes + weights.T @ x.detach() / self.usage[:, None]
        return weights @ self.codes


class Quantizer(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.book = Codebook(3, width)

    def forward(self, x):
        hidden = self.dense(x)
        if x.abs().mean() < 0.1:
            return hidden
        return hidden + self.book(hidden)


def build() -> torch.nn.Module:
    return Quantizer().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 2, 4) * scale,) for i, scale in enumerate((1, 0.01, 2, 1))]
