"""The number of graphs is read from the batch vector and written into a list of sizes, from which the output is
allocated.
"""

import torch
from torch import nn


def segment_sum(values, owner, segments):
    size = list(values.size())
    size[0] = segments
    return values.new_zeros(size).index_add_(0, owner, values)


def offsets(counts):
    size = counts.size()[:0] + (counts.size(0) + 1,) + counts.size()[1:]
    starts = counts.new_empty(size)
    starts.narrow(0, 0, 1).zero_()
    torch.cumsum(counts, dim=0, out=starts.narrow(0, 1, counts.size(0)))
    return starts


class RankInGraph(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.lift = nn.Linear(width, width)

    def forward(self, nodes, owner):
        counts = segment_sum(torch.ones_like(owner), owner, int(owner.max()) + 1)
        rank = torch.arange(len(owner)) - offsets(counts)[owner]
        return self.lift(nodes) * (1 + rank[:, None])


def build() -> torch.nn.Module:
    return RankInGraph().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    return [(_randn(i, 6, 4), torch.tensor(o)) for i, o in enumerate([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]])]
