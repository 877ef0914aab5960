"""Nested tests on a mode tensor choose a submodule, an activation and a pair of numbers, applied afterwards."""

import torch
import torch.nn.functional as F
from torch import nn


class ModalAdapter(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.text, self.audio, self.image = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x, mode):
        if mode == 0:
            proj, act = self.text, F.relu
            gain, shift = 1, 0
        else:
            act = torch.tanh
            if mode in (1, 2):
                proj = self.audio
                gain, shift = (0.5, 1) if x.mean() > 0 else (2.0, -1)
            else:
                proj, gain, shift = self.image, 3, 0.25
        return act(proj(x)) * gain + shift


def build() -> torch.nn.Module:
    return ModalAdapter().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    x = _randn(0, 2, 8).abs()
    return [(x, torch.tensor(0)), (x, torch.tensor(1)), (-x, torch.tensor(2)), (x, torch.tensor(3))]
