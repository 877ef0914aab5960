"""A helper returns a condition joined from any() over a generator, `not`, and a walrus; the caller negates it."""

import torch
from torch import nn


class ResetGate(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)
        self.initial = nn.Parameter(torch.randn(width))

    @staticmethod
    def _is_fresh(done: torch.Tensor, *states: torch.Tensor) -> bool:
        return bool(done.all()) or any(s.abs().sum() == 0 for s in states)

    def forward(self, obs: torch.Tensor, hidden: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        if not self._is_fresh(done, obs, hidden) and (norm := hidden.norm()) < 20:
            hidden = hidden / norm
        else:
            hidden = self.initial.expand_as(hidden)
        return self.cell(obs, hx=hidden)


def build() -> torch.nn.Module:
    return ResetGate().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    obs, hidden = _randn(0, 2, 8), _randn(1, 2, 8)
    some, every = torch.tensor([True, False]), torch.tensor([True, True])
    return [(obs, hidden, some), (obs, hidden, every), (obs, hidden * 0, some), (obs, hidden * 50, some)]
