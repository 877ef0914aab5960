"""A validating method returns early, compares with torch.equal, and asserts on a chained comparison."""

import torch
from torch import nn


class LengthPooler(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def check_inputs(self, lengths, mask):
        if (lengths == mask.size(1)).all():
            return
        assert 0 < lengths.min() <= lengths.max() <= mask.size(1)
        if not torch.equal(mask.sum(dim=1), lengths):
            raise RuntimeError("the mask and the lengths disagree: {} and {}".format(mask.sum(1), lengths))  # noqa: UP032

    def forward(self, states, lengths, mask):
        self.check_inputs(lengths=lengths, mask=mask)
        return {"pooled": self.dense((states * mask[..., None]).sum(1) / lengths[:, None])}


def build() -> torch.nn.Module:
    return LengthPooler().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    padded = torch.tensor([[1, 1, 0], [1, 1, 1]])
    return [(_randn(0, 2, 3, 8), torch.tensor([2, 3]), padded), (_randn(1, 2, 3, 8), torch.tensor([3, 3]), padded)]


def bad_calls() -> list[tuple]:
    states, _, mask = calls()[0]
    return [(states, torch.tensor([1, 3]), mask), (states, torch.tensor([0, 3]), mask * torch.tensor([[0], [1]]))]
