"""The last position, not the length, picks a base frequency in a helper; a decode step has length one."""

import torch
from torch import nn


class SwitchedRotary(nn.Module):
    def __init__(self, dim=8, limit=16):
        super().__init__()
        self.dim, self.limit = dim, limit
        self.register_buffer("inv_freq", self._frequencies(100.0), persistent=False)

    def _frequencies(self, base):
        return 1.0 / base ** (torch.arange(0, self.dim, 2).float() / self.dim)

    def forward(self, x, positions, seq_len=None):
        seq_len = seq_len or int(positions[:, -1].max()) + 1
        inv_freq = self.inv_freq
        if seq_len > self.limit:
            inv_freq = self._frequencies(100.0 * seq_len / self.limit)
        with torch.autocast(device_type=x.device.type, enabled=False):
            angles = positions[..., None].float() * inv_freq
        return x * angles.cos()


def build() -> torch.nn.Module:
    return SwitchedRotary().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 1, 4), torch.tensor(p)[:, None]) for p in ([3, 1], [15, 2], [2, 16], [60, 5])]
