"""Guards protect a gather, a one_hot and a loss from labels that are out of range."""

import torch
import torch.nn.functional as F
from torch import nn


class LabelHead(nn.Module):
    def __init__(self, width=8, classes=4):
        super().__init__()
        self.dense = nn.Linear(width, classes)
        self.register_buffer("prior", torch.linspace(0.5, 2, classes))

    def forward(self, x, labels):
        logits = self.dense(x)
        loss = 0.0
        if labels.min() >= 0 and self.prior[labels].sum() > 0:
            picked = logits.gather(1, labels.unsqueeze(1))
            loss = F.cross_entropy(logits, labels) + picked.mean()
            logits = logits - F.one_hot(labels, logits.size(-1))
        return logits + loss


def build() -> torch.nn.Module:
    return LabelHead().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 3, 8), torch.tensor(labels)) for labels in ([0, 3, 1], [-100, 2, -7])]
