"""A helper joins zeros and a longer mask on with `torch.cat`; the caller strips them by a negative bound."""

import math

import torch
from torch import nn

DYNAMIC_SHAPES = True


class BlockAttention(nn.Module):
    def __init__(self, block=4):
        super().__init__()
        self.block = block
        self.project = nn.Linear(8, 24)

    def _fill_last_block(self, states, keep):
        missing = int(math.ceil(states.size(1) / self.block)) * self.block - states.size(1)
        if missing > 0:
            filler = states.new_zeros(states.size(0), missing, states.size(2))
            states = torch.cat([states, filler], dim=1)
            keep = torch.cat([keep, torch.zeros(keep.shape[0], missing, device=keep.device)], dim=1)
        return states, keep, missing

    def forward(self, states):
        padded, keep, missing = self._fill_last_block(states, torch.ones_like(states[..., 0]))
        batch, blocks = padded.shape[0], padded.shape[1] // self.block
        query, key, value = self.project(padded).reshape(batch, blocks, self.block, 24).chunk(3, dim=-1)
        scores = query @ key.transpose(-1, -2) - 1e4 * (1 - keep.reshape(batch, blocks, 1, self.block))
        mixed = (scores.softmax(-1) @ value).reshape(batch, -1, 8)
        if missing:
            mixed = mixed[:, :-missing]
        return states + mixed


def build() -> torch.nn.Module:
    return BlockAttention().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (11, 12, 10, 16, 5)]
