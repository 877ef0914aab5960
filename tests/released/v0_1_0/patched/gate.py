import torch
from torch import nn

from patched import trace_helpers as rt


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 3)

    def forward(self, x):
        if rt.rejects((x > 99).any(), "too large"):
            raise ValueError("too large")
        x = rt.cond(rt.both(x.sum() > 0, lambda: rt.negate(x.max() > 6)), lambda x: self.dense(x), lambda x: x, (x,))
        return x
