"""A conditional expression picks the amount of left padding, which a slice always strips."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class StridedSummary(nn.Module):
    def __init__(self, stride=3):
        super().__init__()
        self.stride = stride
        self.down = nn.Conv1d(8, 8, stride, stride)

    def forward(self, frames):
        extra = frames.shape[1] % self.stride
        lead = self.stride - extra if extra else 0
        padded = torch.cat([frames.new_zeros((frames.shape[0], lead, 8)), frames], 1)
        summary = self.down(padded.transpose(1, 2)).transpose(1, 2)
        return frames + summary.repeat_interleave(self.stride, dim=1)[:, lead:]


def build() -> torch.nn.Module:
    return StridedSummary().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (12, 10, 16, 7, 9)]
