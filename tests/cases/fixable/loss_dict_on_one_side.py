"""The sides fill an entry of a dict and of a list that exist already; one side holds a comprehension and a loop."""

import torch
from torch import nn


class Heads(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(width, 1) for name in ("box", "mask")})

    def forward(self, x, valid):
        losses = {"total": x.square().mean()}
        features = [x, x.tanh()]
        if valid.any():
            for name, head in self.heads.items():
                losses[name] = (head(x)[:, 0] * valid).sum() / valid.sum()
            features[-1] = torch.stack([f.sin() for f in features]).sum(0)
        else:
            losses.update(box=x.new_zeros(()), mask=x.sum() * 0)
        losses["total"] = losses["total"] + losses["box"]
        return losses["total"], losses["mask"], features


def build() -> torch.nn.Module:
    return Heads().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(0, 2, 8), torch.tensor(v)) for v in ([True, False], [False, False])]
