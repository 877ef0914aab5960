"""A branch calls a helper that always raises, and another builds its message before a warning or an error."""

import torch
from torch import nn


class Bounded(nn.Module):
    def __init__(self, width=8, strict=True):
        super().__init__()
        self.strict = strict
        self.dense = nn.Linear(width, width)

    def _fail(self, what):
        raise ValueError(f"{type(self).__name__}: {what}")

    def forward(self, x):
        if x.isnan().any():
            self._fail("the input holds NaN")
        if x.max() > 50:
            message = f"{x.max():.1f} is too large"
            if self.strict:
                raise OverflowError(message)
            x = x.clamp(max=50)
        return self.dense(x)


def build() -> torch.nn.Module:
    return Bounded().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 2, 8),) for i in range(2)]


def bad_calls() -> list[tuple]:
    return [(torch.full((2, 8), value),) for value in (float("nan"), 99.0)]
