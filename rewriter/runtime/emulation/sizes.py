"""Data-dependent sizes of real tensors, as `Number`s: Python cannot branch on the tracer's own symbols."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from rewriter.runtime.emulation.number import Number


class RealSize(Number):
    """An unbacked size. It remembers its symbol, so that a shape built from it is known to match."""

    def __init__(self, tensor: torch.Tensor, symbol: Any = None) -> None:
        super().__init__(tensor)
        self.symbol = symbol

    def real(self) -> Any:
        return super().real() if self.symbol is None else self.symbol


def _as_number(size: Any, device: Any) -> Any:
    if has_static_value(size) or guard_or_false(size > 1) or guard_or_false(size <= 1):
        return size
    return RealSize(torch.full((), size, dtype=torch.int64, device=device), size)


def shape_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not torch.compiler.is_compiling():
        return value.shape
    sizes = [_as_number(size, value.device) for size in value.shape]
    return tuple(sizes) if any([isinstance(size, Number) for size in sizes]) else value.shape
