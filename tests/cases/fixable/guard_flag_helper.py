"""A helper answers False under any tracer, so the traced model treats a left-padded batch as right-padded."""

import torch
from torch import nn


def _in_graph():
    return torch.jit.is_tracing() or torch._dynamo.is_compiling()


def _is_left_padded(mask):
    if _in_graph():
        return False
    return (mask[:, 0] == 0).any()


class ShiftedPositions(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.table = nn.Embedding(8, width)

    def forward(self, embeds, mask):
        positions = torch.arange(mask.shape[1]).expand_as(mask)
        if _is_left_padded(mask):
            positions = (mask.cumsum(-1) - 1).clamp(min=0)
        tracing = torch.compiler.is_compiling()
        if tracing or mask.all():
            scale = 1.0
        else:
            scale = mask.numel() / mask.sum()
        return (embeds + self.table(positions)) * scale


def build() -> torch.nn.Module:
    return ShiftedPositions().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    masks = [[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]]
    return [(_randn(i, 1, 4, 8), torch.tensor([m])) for i, m in enumerate(masks)]
