"""A count read from a tensor is compared with a length that is symbolic in the trace, on either side of it."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class CountScale(nn.Module):
    def forward(self, x):
        count, length = (x[0] > 0).sum().item(), x.shape[1]
        scale = 3.0 if count == length else 1.0
        shift = 1.0 if length != count else 0.0
        hits = (x[0] > 0).nonzero()[:, 0] + 1 == length
        rows = x[:, x[0] > 0] if x.dim() > 2 else x
        shift += 5.0 if rows.shape[1] == length else 0.0
        return x * scale + shift + hits.sum() + max(count * 2, length) + (count < length)


def build() -> nn.Module:
    return CountScale()


def calls() -> list[tuple]:
    return [(torch.tensor([row, row]),) for row in ([1.0, -2, 3], [1.0, 2, 3, 4], [1.0, -1, -1, -1, -2])]
