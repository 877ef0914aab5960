"""A batch is cut to its longest row before attention, and pooled afterwards."""

import torch
import torch.nn.functional as F
from torch import nn


class TrimmedEncoder(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.tokens, self.places = nn.Embedding(8, width), nn.Embedding(8, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids):
        real = input_ids.ne(0)
        longest = real.sum(dim=1).max()
        input_ids, real = input_ids[:, :longest], real[:, :longest]
        places = torch.arange(input_ids.size(1), device=input_ids.device)
        states = self.norm(self.tokens(input_ids) + self.places(places)).unsqueeze(1)
        mixed = F.scaled_dot_product_attention(states, states, states, attn_mask=real[:, None, None, :])
        return mixed.squeeze(1).mean(dim=1)


def build() -> torch.nn.Module:
    return TrimmedEncoder().eval()


def calls() -> list[tuple]:
    rows = [[[4, 2, 7, 0, 0], [3, 0, 0, 0, 0]], [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]], [[5, 0, 0, 0, 0], [2, 0, 0, 0, 0]]]
    return [(torch.tensor(ids),) for ids in rows]
