"""New rows are joined to the end of a table."""

import torch
from torch import nn

DYNAMIC_SHAPES = True


class ExtendedDecay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("decay", 0.9 ** torch.arange(6.0), persistent=False)

    def forward(self, states):
        have, need = len(self.decay), states.shape[1]
        if need > have:
            more = 0.9 ** torch.arange(have, need, device=states.device).float()
            self.register_buffer("decay", torch.cat([self.decay, more]), persistent=False)
        return states * self.decay.narrow(0, 0, need)[:, None]


def build() -> torch.nn.Module:
    return ExtendedDecay().eval()


def calls() -> list[tuple]:
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, length, 8, generator=generator),) for length in (4, 6, 7, 5, 14)]
