"""A table is moved only when its dtype differs, and a dict of tables is moved inside a tensor branch."""

import torch
from torch import nn


class BandFilter(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.window = torch.hann_window(width, dtype=torch.float64)
        self.bands = {"low": torch.linspace(1, 0, width), "high": torch.linspace(0, 1, width)}
        self.mix = nn.Linear(width, width)

    def forward(self, frames):
        if self.window.device != frames.device or self.window.dtype != frames.dtype:
            self.window = self.window.to(frames)
        frames = frames * self.window
        if frames.diff(dim=-1).abs().mean() > 1:
            band = self.bands["high"].to(frames.device)
        else:
            band = self.bands["low"].to(frames.device)
        return self.mix(frames * band)


def build() -> torch.nn.Module:
    return BandFilter().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 8) * scale,) for scale in (0.2, 9.0, 0.1)]
