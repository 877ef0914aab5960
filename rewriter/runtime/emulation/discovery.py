"""Operations whose result has a size that the values decide: `nonzero`, `unique`, `bincount`, `repeat_interleave`."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.emulation.compaction import raveled, true_coordinates, true_places
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, require
from rewriter.runtime.emulation.formulas import Formula
from rewriter.runtime.emulation.indexing import along_axis
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.ordering import sorted_along
from rewriter.runtime.emulation.padded import Padded, conformed, counts_of, data_of, padded, with_pads
from rewriter.runtime.emulation.pointwise import POINTWISE_HANDLERS
from rewriter.runtime.emulation.terms import looked_up_term, owners_term, stored_term
from rewriter.runtime.emulation.unsized import frozen_copy, unsized


def _nonzero(operation: Operation) -> Any:
    mask = operation.argument(0, "condition")
    if operation.name == "where" and len(operation.args) + len(operation.kwargs) > 1:
        return POINTWISE_HANDLERS["where"](operation)
    if mask.dim() == 0:
        return DECLINED
    coordinates = true_coordinates(mask)
    if operation.name == "where" or operation.kwargs.get("as_tuple"):
        return tuple(coordinates)
    table = torch.stack([coordinate.data for coordinate in coordinates], 1)
    return Padded(table, [coordinates[0].counts[0], None], members=coordinates[0].members)


def distinct(source: Any, consecutive: bool = False) -> tuple[Padded, Any, Padded]:
    """Return the distinct values, each element's index among them, and how often each occurs."""
    values = raveled(source)
    size, counts = data_of(values).shape[0], counts_of(values)
    steps = torch.arange(size, device=values.device)
    ordered, order = (values, steps) if consecutive else sorted_along(values, 0, stable=False)
    data = data_of(ordered)
    starts = with_pads((steps == 0) | (data != data.index_select(0, (steps - 1).clamp(min=0))), counts)
    firsts = true_places(starts)
    groups = (starts.to(torch.int64).cumsum(0) - 1).clamp(min=0)
    tally = torch.zeros_like(groups).scatter_add(0, groups, with_pads(torch.ones_like(groups), counts))
    if not consecutive:
        inverse = torch.where(with_pads(steps >= 0, counts), data_of(order), steps)
        groups = torch.zeros_like(groups).scatter(0, inverse, groups)
    found = with_pads(data.index_select(0, firsts.data), firsts.counts)
    members = None if consecutive or found.dtype.is_floating_point or found.dtype == torch.bool else True
    return Padded(found, firsts.counts, members=members), padded(groups, counts), Padded(tally, firsts.counts)


def _unique(operation: Operation) -> Any:
    source, consecutive = operation.args[0], operation.name == "unique_consecutive"
    first = 1 if consecutive else 2
    if source.dim() == 0 or operation.argument(first + 2, "dim") is not None and source.dim() != 1:
        return DECLINED
    values, inverse, tally = distinct(source, consecutive)
    results = [values]
    if operation.argument(first, "return_inverse", False):
        results.append(inverse.reshape(source.shape))
    if operation.argument(first + 1, "return_counts", False):
        results.append(tally)
    return values if len(results) == 1 else tuple(results)


def _bincount(operation: Operation) -> Any:
    source, weights = operation.args[0], operation.argument(1, "weights")
    least = operation.argument(2, "minlength", 0)
    data = data_of(source).to(torch.int64)
    if holds_proxy(least) or source.dim() != 1:
        return DECLINED
    require(data >= 0, "bincount takes no negative values")
    if weights is None:
        amounts = with_pads(torch.ones_like(data), counts_of(source))
    else:
        amounts = conformed(weights, source).to(torch.float32 if weights.dtype == torch.float32 else torch.float64)
    needed = (with_pads(data, counts_of(source), -1).max() + 1).clamp(min=least)

    def tally(size: Any) -> torch.Tensor:
        bins = torch.zeros(size + 1, dtype=amounts.dtype, device=data.device)
        return bins.scatter_add(0, data.clamp(0, size), amounts)[:size].clone()

    if least == 0:
        return unsized(Number(needed), 0, tally, operation.run_for_real)
    # Callers give `minlength` to fix the size. A value beyond it has no place in a static graph.
    require(needed == least, "bincount met a value beyond minlength")
    return tally(least)


def _repeat_interleave(operation: Operation) -> Any:
    """Handle `repeat_interleave` of a ragged tensor, or by repeats from a tensor."""
    source, repeats, axis = operation.args[0], operation.argument(1, "repeats"), operation.argument(2, "dim")
    if repeats is None:
        if isinstance(source, Padded):
            return DECLINED
        source, repeats = torch.arange(source.shape[0], device=source.device), source
    if not isinstance(repeats, (Number, Padded, torch.Tensor)) and not isinstance(source, Padded):
        return DECLINED
    source, axis = (raveled(source), 0) if axis is None else (source, axis % source.dim())
    data, count = data_of(source), counts_of(source)[axis]
    if isinstance(repeats, int):
        counts = [
            count * repeats if other == axis and count is not None else n for other, n in enumerate(source.counts)
        ]
        return Padded(
            data.index_select(axis, torch.arange(data.shape[axis] * repeats, device=data.device) // repeats), counts
        )
    slots = padded(torch.zeros(data.shape[axis], device=data.device), [count])
    repeats = conformed(repeats.tensor if isinstance(repeats, Number) else repeats, slots).to(torch.int64)
    require(repeats >= 0, "repeats must not be negative")
    ends, total = repeats.cumsum(0), repeats.sum()

    def sources(size: Any) -> torch.Tensor:
        marks = torch.zeros(size + 1, dtype=torch.int64, device=data.device)
        marks = marks.scatter_add(0, ends.clamp(0, size), torch.ones_like(ends))
        return marks.cumsum(0)[:size].clamp(max=data.shape[axis] - 1)

    size = operation.kwargs.get("output_size")
    if size is None or isinstance(size, Number):
        if under_jax():
            return Formula(looked_up_term(stored_term(source), axis, owners_term(ends, Number(total))))
        if any([n is not None for other, n in enumerate(counts_of(source)) if other != axis]):
            return DECLINED
        kept = frozen_copy(data)
        return unsized(
            Number(total), axis, lambda size: kept.index_select(axis, sources(size)), operation.run_for_real
        )
    require(total == size, "the repeats do not add up to output_size")
    return along_axis(source, axis, sources(size))


DISCOVERY_HANDLERS = {
    **dict.fromkeys(("nonzero", "argwhere", "where"), _nonzero),
    **dict.fromkeys(("unique", "unique_consecutive"), _unique),
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
}
