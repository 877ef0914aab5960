"""Joining, splitting and padding along axes whose sizes depend on data."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.compaction import compacted
from rewriter.runtime.emulation.dispatch import DECLINED, Deferred, Operation, holds_proxy, require
from rewriter.runtime.emulation.indexing import along_axis, as_size
from rewriter.runtime.emulation.number import Number, common_dtype, scalar_tensor
from rewriter.runtime.emulation.padded import Padded, along, counts_of, data_of, padded, rewrapped, unified, view_of
from rewriter.runtime.emulation.split_pieces import as_split_pieces
from rewriter.runtime.emulation.structure import Flagged


class Entry(Flagged):
    """An item of a Python list that is there only where `present` holds."""

    def plain(self) -> Any:
        raise Untraceable("tensor values decide whether this item is in its list")


def _without_empty_vectors(items: list[Any]) -> list[Any]:
    """Drop empty vectors beside tensors of another rank, as `torch.cat` does. They still promote the dtype."""
    values = [item.value if isinstance(item, Entry) else item for item in items]
    if len({value.dim() == 1 for value in values}) == 1:
        return items
    dtype, kept = values[0].dtype, []
    for value in values:
        dtype = common_dtype(dtype, value.dtype)
    for item, value in zip(items, values, strict=True):
        if value.dim() != 1:
            kept.append(Entry(item.present, value.to(dtype)) if isinstance(item, Entry) else value.to(dtype))
        else:
            is_blank = scalar_tensor(value.shape[0], value.device) == 0
            require(is_blank | ~item.present if isinstance(item, Entry) else is_blank, "cat got tensors of two ranks")
    return kept


def joined(items: list[Any], axis: int, stack: bool = False) -> Any:
    """Compute `torch.cat` or `torch.stack` of tensors, ragged tensors and entries."""
    items = items if stack else _without_empty_vectors(items)
    values = [item.value if isinstance(item, Entry) else item for item in items]
    values = [value.unsqueeze(axis) for value in values] if stack else values
    rank = values[0].dim()
    axis %= rank
    labels = [[("own", index) if other == axis else other for other in range(rank)] for index in range(len(values))]
    datas, found = unified(values, labels)
    data, counts = torch.cat(datas, axis), [found.get(other) for other in range(rank)]
    has_entries = any([isinstance(item, Entry) for item in items])
    if not has_entries and all([counts_of(value)[axis] is None for value in values]):
        return rewrapped(data, counts)
    flags = []
    for item, value in zip(items, values, strict=True):
        places = torch.arange(data_of(value).shape[axis], device=data.device)
        inside = places < scalar_tensor(value.shape[axis], data.device)
        flags.append(inside & item.present if isinstance(item, Entry) else inside)
    return compacted(data, axis, torch.cat(flags), counts)


def _join(operation: Operation) -> Any:
    items = operation.argument(0, "tensors")
    if not isinstance(items, (tuple, list)) or not holds_proxy(items):
        return DECLINED
    for item in items:
        if isinstance(item, Entry) and isinstance(item.value, Deferred):
            return item.value.intercept(operation)
    items = [item if isinstance(item, (Entry, Padded, torch.Tensor)) else item.plain() for item in items]
    if all([isinstance(item, Entry) for item in items]):
        require(torch.stack([item.present for item in items]).any(), f"{operation.name} of an empty list")
    return joined(items, operation.argument(1, "dim", 0), operation.name == "stack")


def _split(operation: Operation) -> Any:
    """Handle `split` and `tensor_split`."""
    source, axis = operation.args[0], operation.argument(2, "dim", 0)
    cuts = operation.argument(1, "split_size_or_sections", operation.kwargs.get("split_size"))
    if isinstance(cuts, torch.Tensor) and cuts.dim() == 1:
        cuts = list(cuts.unbind(0))
    if not isinstance(cuts, (tuple, list)):
        return _static_pieces(operation)
    cuts = [as_size(cut) for cut in cuts]
    if not holds_proxy(cuts) and counts_of(source)[axis] is None:
        return _static_pieces(operation)
    if operation.name == "tensor_split":
        edges = [None, *cuts, None]
    else:
        edges = [0]
        for size in cuts:
            require(scalar_tensor(size, source.device) >= 0, "a split size is negative")
            edges.append(edges[-1] + size)
        whole = scalar_tensor(source.shape[axis], source.device)
        require(scalar_tensor(edges[-1], source.device) == whole, "the split sizes do not add up to the size")
    pieces = [along_axis(source, axis, slice(a, b)) for a, b in zip(edges[:-1], edges[1:], strict=True)]
    return tuple(as_split_pieces(source, axis, pieces) if under_jax() and operation.name != "tensor_split" else pieces)


def _static_pieces(operation: Operation) -> Any:
    """Handle `chunk`, `unbind` or `split` along a static axis."""
    source, unbind = operation.args[0], operation.name == "unbind"
    if not isinstance(source, Padded) or holds_proxy((operation.args[1:], operation.kwargs)):
        return DECLINED
    axis = operation.argument(1 if unbind else 2, "dim", 0) % source.dim()
    if source.counts[axis] is not None:
        return DECLINED
    counts = [count for other, count in enumerate(source.counts) if not unbind or other != axis]
    return tuple([view_of(source, piece, counts) for piece in operation.run(source.data)])


def _pad(operation: Operation) -> Any:
    source, amounts = operation.args[0], [as_size(amount) for amount in operation.argument(1, "pad")]
    fill = operation.argument(3, "value") or 0
    if not isinstance(source, Padded) or operation.argument(2, "mode", "constant") != "constant" or holds_proxy(fill):
        return DECLINED
    data, counts = source.data, counts_of(source)
    for pair in range(len(amounts) // 2):
        axis, before, after = source.dim() - 1 - pair, amounts[2 * pair], amounts[2 * pair + 1]
        size = source.shape[axis]
        resized = _size_after_padding(data.shape[axis], size, before, after)
        if resized is None:
            return DECLINED
        capacity, count = resized
        places = torch.arange(capacity, device=data.device) - scalar_tensor(before, data.device)
        inside = along((places >= 0) & (places < scalar_tensor(size, data.device)), axis, data.dim())
        moved = data.index_select(axis, places.clamp(0, data.shape[axis] - 1))
        data, counts[axis] = torch.where(inside, moved, torch.full_like(moved, fill)), count
    return padded(data, counts)


def _size_after_padding(capacity: Any, size: Any, before: Any, after: Any) -> Any:
    """Return the capacity and count of an axis after padding, or `None` if no static capacity is known."""
    dynamic = [amount for amount in (before, after) if isinstance(amount, Number)]
    if not dynamic:
        return capacity + before + after, size + before + after if isinstance(size, Number) else None
    if len(dynamic) > 1 or not isinstance(size, Number):
        return None
    # Padding back to a fixed length: the amount is `length - n`, where `n` is the size or the bound of its slice.
    anchor, scale, offset = dynamic[0].line
    cut = getattr(size, "cut", None)
    if scale != -1 or not (anchor is size.tensor or cut is not None and anchor is cut[0]):
        return None
    require(anchor == size.tensor, "a slice that is padded back to a fixed length was cut short")
    return offset + (after if dynamic[0] is before else before), None


JOINING_HANDLERS = {
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), _join),
    **dict.fromkeys(("split", "split_with_sizes", "tensor_split"), _split),
    **dict.fromkeys(("chunk", "unbind"), _static_pieces),
    "pad": _pad,
}
