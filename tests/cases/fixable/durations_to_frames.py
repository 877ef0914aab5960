"""Each token is repeated for its duration, and the frames are written into a buffer of fixed length."""

import torch
from torch import nn


class LengthRegulator(nn.Module):
    def __init__(self, width=8, frames=10):
        super().__init__()
        self.frames = frames
        self.dense = nn.Linear(width, width)

    def forward(self, tokens, durations):
        repeated = self.dense(torch.repeat_interleave(tokens, durations, dim=0))
        output = tokens.new_zeros(self.frames, tokens.size(1))
        output[: repeated.shape[0]] = repeated
        return output


def build() -> torch.nn.Module:
    return LengthRegulator().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 3, 8), torch.tensor(d)) for i, d in enumerate(([2, 0, 3], [4, 4, 1], [1, 1, 1]))]
