"""Early returns of dicts, one inside a with block and one inside a loop over submodules."""

import torch
from torch import nn


class Cascade(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.fallback = nn.Linear(width, width)

    def forward(self, x):
        with torch.no_grad():
            if not x.any():
                return {"logits": torch.zeros_like(x), "stage": torch.tensor(-1)}
        for index, stage in enumerate(self.stages):
            x = 2 * x + 0.01 * stage(x)
            if x.abs().max() > 10:
                return {"logits": x, "stage": torch.tensor(index)}
        return {"logits": self.fallback(x), "stage": torch.tensor(len(self.stages))}


def build() -> torch.nn.Module:
    return Cascade().eval()


def calls() -> list[tuple]:
    return [(torch.eye(8)[:2] * height,) for height in (3.0, 0.0, 8.0, 0.5)]
