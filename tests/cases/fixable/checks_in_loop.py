"""Checks sit in a loop over named inputs, in a try block's else side, and in the last arm of a chain."""

import torch
from torch import nn


def _require_finite(**tensors):
    for name, tensor in tensors.items():
        if torch.isnan(tensor).any() or torch.isinf(tensor).any():
            bad = (~torch.isfinite(tensor)).sum().item()
            message = f"{name} holds {bad} values that are not finite"
            raise FloatingPointError(message)


class MixtureHead(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.proj = nn.Linear(width, 3)

    def forward(self, features, weights):
        _require_finite(features=features, weights=weights)
        assert torch.all(weights >= 0) and weights.sum() > 0, "weights must be non-negative"
        total = weights.sum(-1)
        if torch.allclose(total, torch.ones_like(total)):
            mix = weights
        elif (total > 1).all():
            mix = weights / total.unsqueeze(-1)
        else:
            raise ValueError(f"cannot normalise weights that sum to {total.tolist()}")
        return (self.proj(features) * mix).sum(-1)


def build() -> torch.nn.Module:
    return MixtureHead().eval()


def _randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def calls() -> list[tuple]:
    weights = _randn(1, 2, 3).softmax(-1)
    return [(_randn(0, 2, 8), weights), (_randn(2, 2, 8), weights * 3)]


def bad_calls() -> list[tuple]:
    features, weights = calls()[0]
    return [(features / 0, weights), (features, weights / 2), (features, torch.tensor([[2.0, -1.0, 0.0]] * 2))]
