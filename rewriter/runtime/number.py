"""A Python number whose value lives in the graph."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.structure import StandIn


class Number(StandIn):
    """Wraps a 0-d bool, int64 or float64 tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def parts(self) -> tuple[Any, ...]:
        return (self.tensor,)

    def plain(self) -> torch.Tensor:
        return self.tensor


def scalar_tensor(value: Any, device: Any) -> torch.Tensor:
    """A Python number or a `Number` as a 0-d tensor that loses none of its precision."""
    if isinstance(value, Number):
        return value.tensor
    dtype = torch.bool if isinstance(value, bool) else torch.float64 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=dtype, device=device)
