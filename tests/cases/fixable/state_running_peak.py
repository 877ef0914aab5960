"""A method called from a tensor branch registers a buffer again and records a Python number read from the input."""

import torch
from torch import nn


class PeakQuantizer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.peak = 1.0
        self.register_buffer("levels", torch.linspace(-1, 1, width), persistent=False)
        self.register_buffer("rescales", torch.zeros((), dtype=torch.long))
        self.dense = nn.Linear(width, width)

    @torch.no_grad()
    def _widen(self, peak):
        self.peak = peak
        self.register_buffer("levels", torch.linspace(-1, 1, self.levels.numel()) * peak, persistent=False)
        self.rescales += 1

    def forward(self, x):
        peak = x.detach().abs().max()
        if peak > self.peak:
            self._widen(peak)
        return self.dense(x / self.peak) + self.levels, self.rescales.clone()


def build() -> torch.nn.Module:
    return PeakQuantizer().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 8) * scale,) for scale in (0.1, 3.0, 1.0, 8.0, 0.1)]
