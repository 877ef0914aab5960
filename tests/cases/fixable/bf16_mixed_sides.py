"""One side computes in float32 from a plain attribute; a Python number that bfloat16 cannot hold scales the result."""

import torch
from torch import nn


class WideNorm(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.phases = torch.linspace(100.3, 900.7, width)

    def forward(self, x):
        gain = 1.003
        if x.abs().amax() > 8:
            self.phases = self.phases.to(x.device)
            x = (x.float() * self.phases).sin().to(x.dtype)
            gain = 0.3337
        return x * gain * self.weight


def build() -> torch.nn.Module:
    return WideNorm().to(torch.bfloat16).eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [((_randn(0, 4, 8) * scale).bfloat16(),) for scale in (1, 20)]
