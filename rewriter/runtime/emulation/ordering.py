"""Sorting, and the operations that reorder an axis."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.internals import is_exporting
from rewriter.runtime.core.onnx_operations import under_onnx
from rewriter.runtime.emulation.dispatch import DECLINED, Operation, holds_proxy, require
from rewriter.runtime.emulation.indexing import along_axis, as_size
from rewriter.runtime.emulation.number import Number, scalar_tensor
from rewriter.runtime.emulation.padded import Padded, counts_of, data_of, padded
from rewriter.runtime.emulation.reductions import ValuesAndIndices, wrapped_results


def sorted_along(source: Any, axis: int, descending: bool = False, stable: bool = True) -> Any:
    """Sort, and leave the pads at the end. Without `stable`, an exported program may order equal values freely."""
    data, counts = data_of(source), counts_of(source)
    axis %= data.dim()
    order = _order(data, axis, descending, stable)
    if counts[axis] is not None:
        # No fill value sorts after NaN, so the pads are sorted along and then moved out.
        size = data.shape[axis]
        ranks = torch.ones_like(order).cumsum(axis) + size * (order >= counts[axis].tensor).to(order.dtype)
        order = order.gather(axis, ranks.argsort(axis))
    return wrapped_results((data.gather(axis, order), order), counts)


def _order(data: torch.Tensor, axis: int, descending: bool, stable: bool) -> torch.Tensor:
    keys = data.to(torch.int64) if data.dtype == torch.bool else data
    # The ONNX exporter lacks the stable overload, and needs none: ONNX puts the first of equal values first.
    if under_onnx() or is_exporting() and not stable:
        return keys.sort(dim=axis, descending=descending)[1]
    return keys.sort(dim=axis, descending=descending, stable=True)[1]


def _sort(operation: Operation) -> Any:
    source = operation.args[0]
    if not isinstance(source, Padded):
        return DECLINED
    axis, descending = operation.argument(1, "dim", -1), operation.argument(2, "descending", False)
    result = sorted_along(source, axis, descending, bool(operation.kwargs.get("stable")))
    return result if operation.name == "sort" else result.indices


def _topk(operation: Operation) -> Any:
    """Handle `topk` and `kthvalue`."""
    source, k, axis = operation.args[0], as_size(operation.argument(1, "k")), operation.argument(2, "dim", -1)
    if not holds_proxy((source, k)):
        return DECLINED
    counts, single = counts_of(source), operation.name == "kthvalue"
    if counts[axis] is None and not isinstance(k, Number) and not single:
        return wrapped_results(operation.run(data_of(source)), counts)
    wanted, size = scalar_tensor(k, source.device), scalar_tensor(source.shape[axis], source.device)
    require((wanted >= (1 if single else 0)) & (wanted <= size), "k is out of range")
    ordered = sorted_along(source, axis, not single and operation.argument(3, "largest", True), stable=False)
    if single:
        part = (wanted - 1).reshape(1) if operation.argument(3, "keepdim", False) else k - 1
    else:
        part = slice(None, k) if isinstance(k, Number) else torch.arange(k, device=source.device)
    return ValuesAndIndices(along_axis(ordered.values, axis, part), along_axis(ordered.indices, axis, part))


def _permuted(source: Any, axis: int, shift: Any) -> Any:
    """Roll `source` by `shift` along `axis`, or flip it if that is `None`."""
    data = data_of(source)
    size = scalar_tensor(source.shape[axis], data.device).clamp(min=1)
    places = torch.arange(data.shape[axis], device=data.device)
    index = size - 1 - places if shift is None else places - scalar_tensor(shift, data.device)
    return padded(data.index_select(axis, index % size), counts_of(source))


def _flip(operation: Operation) -> Any:
    source = operation.args[0]
    if not isinstance(source, Padded):
        return DECLINED
    for axis in operation.sizes(1):
        source = _permuted(source, axis, None)
    return source


def _roll(operation: Operation) -> Any:
    source, shifts, axes = operation.args[0], operation.argument(1, "shifts"), operation.argument(2, "dims")
    shifts = [as_size(shift) for shift in (shifts if isinstance(shifts, (tuple, list)) else [shifts])]
    if not holds_proxy((source, shifts)) or axes is None and source.dim() != 1:
        return DECLINED
    for shift, axis in zip(shifts, axes if isinstance(axes, (tuple, list)) else [axes or 0], strict=True):
        source = _permuted(source, axis, shift)
    return source


def _diff(operation: Operation) -> Any:
    source, axis = operation.args[0], operation.argument(2, "dim", -1)
    plain = operation.argument(1, "n", 1) == 1 and len(operation.args) <= 3
    if not isinstance(source, Padded) or not plain or "prepend" in operation.kwargs or "append" in operation.kwargs:
        return DECLINED
    later, earlier = along_axis(source, axis, slice(1, None)), along_axis(source, axis, slice(None, -1))
    return later != earlier if source.dtype == torch.bool else later - earlier


def _triangle(operation: Operation) -> Any:
    source, diagonal = operation.args[0], as_size(operation.argument(1, "diagonal", 0))
    if not holds_proxy((source, diagonal)):
        return DECLINED
    data = data_of(source)
    rows, columns = [torch.arange(size, device=data.device) for size in data.shape[-2:]]
    above = columns - rows[:, None] - scalar_tensor(diagonal, data.device)
    keep = above <= 0 if operation.name == "tril" else above >= 0
    return padded(
        data & keep if data.dtype == torch.bool else torch.where(keep, data, torch.zeros_like(data)), counts_of(source)
    )


ORDERING_HANDLERS = {
    **dict.fromkeys(("sort", "argsort"), _sort),
    **dict.fromkeys(("topk", "kthvalue"), _topk),
    **dict.fromkeys(("tril", "triu"), _triangle),
    "flip": _flip,
    "roll": _roll,
    "diff": _diff,
}
