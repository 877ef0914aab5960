"""The inputs of the fixtures. A pickle applies only to this exact text: do not edit it."""

import torch
from torch import nn
from rewriter import runtime as rt


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 3)

    def forward(self, x):
        if rt.rejects((x > 99).any(), "too large"):
            raise ValueError("too large")
        x = rt.cond(rt.both(x.sum() > 0, lambda: rt.negate(x.max() > 6)), lambda x: self.dense(x), lambda x: x, (x,))
        return x


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.peak = torch.ones(())
        self.rates = torch.arange(3.0)
        rt.carry_state(self, "peak", tensors=("peak",))
        rt.pin_buffers(self, "rates")

    @rt.stateful("peak")
    def forward(self, x):
        taken = rt.truth(x.max() > self.peak)
        if taken is not False:
            before = rt.snapshot(self, "peak", taken=taken)
            self.peak = x.max()
            rt.commit(taken, self, before)
        return x / self.peak + self.rates.to(x.device)


class Selects(nn.Module):
    def forward(self, x):
        return x - rt.staged(x)[x > 0].sum() / rt.staged(max)(rt.staged(x.max()).item(), 2.0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(3, 3)
        self.cell_weights = rt.RecurrentWeights(self.cell)

    def forward(self, x):
        return rt.recurrent(self, "cell")(x)[0]


class Shaped(nn.Module):
    def forward(self, x):
        if x.dim() != 2:
            x = x.flatten(1)
        x = x + rt.placed(torch.ones(x.shape[0], 1))
        x[0] += len(x)
        x = rt.where(x.sum() > 0, lambda x: x * 2, lambda x: x, (x,))
        return x


def build():
    torch.manual_seed(0)
    return nn.Sequential(Gate(), Peak(), Selects(), Recurrent())


def calls():
    return [torch.arange(6.0).view(2, 3) - shift for shift in (0, 9, -4, 1)]
