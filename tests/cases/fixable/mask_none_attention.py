"""A helper returns None or an additive mask, which a submodule takes by keyword and tests against None."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, is_causal=bias is None).squeeze(1)


class Decoder(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.ModuleList([Attention(width), Attention(width)])

    def _bias(self, mask, dtype):
        if mask is None or 0 not in mask:
            return None
        return (1.0 - mask[:, None, None, :].to(dtype)) * -1e4

    def forward(self, x, mask):
        bias = self._bias(mask, x.dtype)
        for block in self.blocks:
            x = x + block(x, bias=bias)
        return x


def build() -> torch.nn.Module:
    return Decoder().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 1, 4, 8), torch.tensor([m])) for i, m in enumerate([[1, 1, 1, 1], [1, 1, 0, 0]])]
