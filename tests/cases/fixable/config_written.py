"""Forward fills in a config field on first use and reads others, edited after construction, through getattr."""

import dataclasses

import torch
from torch import nn


@dataclasses.dataclass
class Settings:
    width: int = 8
    reduction: str | None = None
    floor: float = 0.0


class Scorer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.dense = nn.Linear(config.width, 1)

    def forward(self, x):
        if self.config.reduction is None:
            self.config.reduction = "mean" if x.dim() == 3 else "none"
        scores = self.dense(x)
        if x.mean() < self.config.floor:
            scores = scores - getattr(self.config, "penalty", 1.0)
        return scores.mean(1) if self.config.reduction == "mean" else scores


def _edited(model):
    model.config.floor, model.config.penalty = 2.0, 7.0
    return model


def build() -> torch.nn.Module:
    return _edited(Scorer(Settings())).eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 3, 8) + shift,) for shift in (1, 4, -3)]
