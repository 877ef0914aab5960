import torch
from torch import nn

from patched import trace_helpers as rt


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.peak = torch.ones(())
        self.rates = torch.arange(3.0)
        rt.carry_state(self, "peak", tensors=("peak",))

    @rt.stateful("peak")
    def forward(self, x):
        taken = rt.truth(x.max() > self.peak)
        if taken is not False:
            before = rt.snapshot(self, "peak", taken=taken)
            self.peak = x.max()
            rt.commit(taken, self, before)
        return x / self.peak + self.rates.to(x.device)
