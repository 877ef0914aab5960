"""The inputs of the fixtures. A pickle applies only to this exact text: do not edit it."""

import torch
from torch import nn


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 3)

    def forward(self, x):
        if (x > 99).any():
            raise ValueError("too large")
        if x.sum() > 0 and not x.max() > 6:
            x = self.dense(x)
        return x


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.peak = torch.ones(())
        self.rates = torch.arange(3.0)

    def forward(self, x):
        if x.max() > self.peak:
            self.peak = x.max()
        return x / self.peak + self.rates.to(x.device)


class Selects(nn.Module):
    def forward(self, x):
        return x - x[x > 0].sum() / max(x.max().item(), 2.0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(3, 3)

    def forward(self, x):
        return self.cell(x)[0]


class Shaped(nn.Module):
    def forward(self, x):
        if x.dim() != 2:
            x = x.flatten(1)
        x = x + torch.ones(x.shape[0], 1)
        x[0] += len(x)
        if x.sum() > 0:
            x = x * 2
        return x


def build():
    torch.manual_seed(0)
    return nn.Sequential(Gate(), Peak(), Selects(), Recurrent())


def calls():
    return [torch.arange(6.0).view(2, 3) - shift for shift in (0, 9, -4, 1)]
