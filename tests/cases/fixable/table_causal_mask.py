"""A helper returns early while a causal mask is large enough, and otherwise rounds it up to a power of two."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class GrowingMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("allowed", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)

    def _reserve(self, length):
        if length <= self.allowed.size(0):
            return
        size = 1 << (length - 1).bit_length()
        self.allowed = torch.ones(size, size, dtype=torch.bool, device=self.allowed.device).tril()

    def forward(self, states):
        length = states.size(1)
        self._reserve(length)
        scores = (states @ states.mT).masked_fill(~self.allowed[:length, :length], -1e4)
        return scores.softmax(-1) @ states


def build() -> torch.nn.Module:
    return GrowingMask().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (6, 3, 4, 11, 5)]
