"""Move the elements that a mask picks to the front of a tensor of static size."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import Padded, counts_of, data_of, padded, ragged_axes, validity


def true_places(flags: torch.Tensor) -> Padded:
    """Return the positions at which a 1-d bool tensor is true."""
    size = flags.shape[0]
    steps = flags.to(torch.int64)
    # Every other element goes to one spare slot, which is then dropped.
    slots = torch.where(flags, steps.cumsum(0) - 1, torch.full_like(steps, size))
    spread = torch.zeros(size + 1, dtype=torch.int64, device=flags.device)
    places = spread.scatter(0, slots, torch.arange(size, device=flags.device))
    return Padded(places[:size].clone(), [Number(steps.sum(), size)], members=flags)


def true_coordinates(mask: Any) -> list[Padded]:
    """Compute `mask.nonzero(as_tuple=True)`."""
    flags = data_of(mask)
    places = true_places((flags if flags.dtype == torch.bool else flags != 0).reshape(-1))
    if flags.dim() <= 1:
        return [places]
    rest, coordinates = places.data, []
    for size in list(flags.shape)[:0:-1]:
        coordinates.append(rest - rest // size * size)  # ONNX has no remainder by a dynamic size.
        rest = rest // size
    return [Padded(coordinate, places.counts) for coordinate in [rest, *coordinates[::-1]]]


def compacted(data: torch.Tensor, axis: int, keep: torch.Tensor, counts: list[Any]) -> Any:
    """Keep the slices along `axis` that `keep` marks. `counts` describes the other axes."""
    places = true_places(keep)
    counts = [places.counts[0] if other == axis else count for other, count in enumerate(counts)]
    return padded(data.index_select(axis, places.data), counts)


def raveled(value: Any) -> Any:
    """Compute `value.reshape(-1)`."""
    data = data_of(value)
    if not isinstance(value, Padded) or data.dim() == 1:
        return value if data.dim() == 1 else data.reshape(-1)
    if ragged_axes(value) == [0]:
        return Padded(data.reshape(-1), [value.numel()])
    return compacted(data.reshape(-1), 0, validity(data, counts_of(value)).expand(data.shape).reshape(-1), [None])
