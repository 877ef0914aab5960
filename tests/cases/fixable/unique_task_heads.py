"""Rows go to the head of their task, in a loop over the tasks that occur, and a dictionary scales the result."""

import torch
from torch import nn


class TaskHeads(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(width, 3) for _ in range(3))
        self.gains = {0: 1.0, 1: 0.5, 2: 2.0}

    def forward(self, features, tasks):
        logits = features.new_zeros(len(features), 3)
        for task in torch.unique(tasks):
            number = task.item()
            rows = tasks == task
            if rows.sum() > 0:
                logits[rows] = self.heads[number](features[rows]) * self.gains[number]
        return logits


def build() -> torch.nn.Module:
    return TaskHeads().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    tasks = ([0, 2, 2, 0], [1, 1, 1, 1], [2, 1, 0, 1])
    return [(_randn(i, 4, 8), torch.tensor(t)) for i, t in enumerate(tasks)]
