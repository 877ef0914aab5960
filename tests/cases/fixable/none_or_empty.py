"""`is None or` shields a tensor test before an early return; the submodule is called with and without the tensor."""

import torch
from torch import nn


class CrossBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x, context=None, **kwargs):
        padding = kwargs.get("padding")
        if context is None or padding is None or padding.all():
            return x, None
        update, _ = self.attention(x, context, context, key_padding_mask=padding, need_weights=False)
        return x + update, None


class Conditioned(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.block = CrossBlock(width)

    def forward(self, x, context, padding):
        return self.block(x, context=context, padding=padding)[0] - 0.5 * self.block(x)[0]


def build() -> torch.nn.Module:
    return Conditioned().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    masks = [[False, False, True], [True, True, True]]
    return [(_randn(0, 1, 2, 8), _randn(1, 1, 3, 8), torch.tensor([m])) for m in masks]
