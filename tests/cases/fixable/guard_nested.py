"""The value test is nested under the tracing guard, and repairs rows that attend to nothing."""

import torch
from torch import nn


class SafeAttention(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.qk = nn.Linear(width, width)

    def forward(self, x, keep):
        if not (torch.jit.is_scripting() or torch.compiler.is_compiling()):
            empty = ~keep.any(dim=-1, keepdim=True)
            if empty.any():
                keep = keep | empty
        scores = self.qk(x) @ x.mT
        return (scores.softmax(-1) * keep[:, None]) @ x


def build() -> torch.nn.Module:
    return SafeAttention().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    masks = [[[1, 1, 0], [1, 0, 0]], [[0, 0, 0], [1, 1, 0]]]
    return [(_randn(i, 2, 3, 8), torch.tensor(m).bool()) for i, m in enumerate(masks)]
