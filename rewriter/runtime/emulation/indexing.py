"""Subscripts whose indices, slice bounds or masks come from tensor values."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.tracers import is_abstract
from rewriter.runtime.emulation.compaction import true_coordinates
from rewriter.runtime.emulation.dispatch import (
    DECLINED,
    Operand,
    Operation,
    holds_proxy,
    require,
)
from rewriter.runtime.emulation.known import KnownTensor
from rewriter.runtime.emulation.number import Number, distance, read_number, scalar_tensor
from rewriter.runtime.emulation.padded import (
    Padded,
    SliceLength,
    broadcast_data,
    conformed,
    counts_of,
    data_of,
    is_tensor_like,
    padded,
    rewrapped,
    size_product,
    view_of,
)
from rewriter.runtime.emulation.structure import Proxy
from rewriter.runtime.torchax.constants import torchax_indexable, torchax_tensor

_FULL_SLICE = slice(None, None, None)


def as_size(value: Any) -> Any:
    """Convert anything that Python would take as an index to a Python number or a `Number`."""
    if isinstance(value, KnownTensor):
        return value.value
    value = value.operand() if isinstance(value, Operand) else value
    if isinstance(value, Padded):
        return value.item()
    if not isinstance(value, torch.Tensor):
        return value
    if not is_abstract(value) or value.dtype.is_complex:
        return value.item()
    count = getattr(value, "_as_count", None)
    if count is None:
        return read_number(value)
    require(value == count.tensor, "a count that is used as a size was changed in place")
    return count


def counted_along(count: Any, mask: Any, axis: int) -> Any:
    """Return `count`, a sum along `axis` of `mask`. While tracing, record the size of that axis as its bound."""
    if is_abstract(count) and isinstance(mask, torch.Tensor) and mask.dtype == torch.bool:
        count._as_count = Number(read_number(count).tensor, mask.shape[axis])
    return count


def mask_sum(mask: Any) -> Any:
    """Return `mask.sum()`. While tracing, record the number of elements as its bound, for its use as a size."""
    count = mask.sum()
    return counted_along(count, mask.flatten(), 0) if is_abstract(count) else count


def is_mask(part: Any) -> bool:
    return is_tensor_like(part) and part.dtype in (torch.bool, torch.uint8)


def is_full_slice(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


class RelativeStop(Proxy):
    """The end of a range, known to lie `width` after its start."""

    def __init__(self, stop: Any, width: Any) -> None:
        self.stop = stop
        self.width = width

    def plain(self) -> Any:
        return self.stop.item()


def as_slice_bound(value: Any, width: Any = None) -> Any:
    """Return `value`. While tracing, wrap a tensor so that dynamo does not read it when it is put into a slice."""
    if not is_abstract(value):
        return value
    return RelativeStop(value, width) if isinstance(width, (int, torch.SymInt)) else as_size(value)


def _normal_part(part: Any, device: Any) -> Any:
    if isinstance(part, slice) and isinstance(part.stop, RelativeStop):
        start = as_size(part.start)
        return slice(start, start + part.stop.width, as_size(part.step))
    if isinstance(part, slice):
        return slice(as_size(part.start), as_size(part.stop), as_size(part.step))
    if isinstance(part, KnownTensor) and part.rank == 0:
        return part.value
    part = part.operand() if isinstance(part, Operand) else part
    if isinstance(part, (list, range)):
        items = [as_size(item) for item in part]
        return torch.stack([scalar_tensor(item, device) for item in items]) if items else part
    if isinstance(part, torch.Tensor):
        return as_size(part) if part.dim() == 0 and not is_mask(part) else part.to(device)
    return part


def normal_key(key: Any, source: Any) -> Any:
    """Expand `key` to one entry for each axis and each new axis. Return `None` if it is better left to torch."""
    parts = [_normal_part(part, source.device) for part in (key if isinstance(key, tuple) else (key,))]
    used = 0
    for part in parts:
        if isinstance(part, (bool, list, range)) or is_mask(part) and part.dim() == 0:
            return None
        if isinstance(part, slice) and isinstance(part.step, Number):
            return None
        used += 0 if part is None or part is Ellipsis else part.dim() if is_mask(part) else 1
    if used > source.dim():
        return None
    rest = [_FULL_SLICE] * (source.dim() - used)
    for index, part in enumerate(parts):
        if part is Ellipsis:
            return parts[:index] + rest + parts[index + 1 :]
    return parts + rest


def _depends_on_values(key: Any) -> bool:
    for part in key if isinstance(key, tuple) else (key,):
        if holds_proxy(part) or is_mask(part) or isinstance(part, torch.Tensor) and part.dim() == 0:
            return True
        inner = (part.start, part.stop) if isinstance(part, slice) else part if isinstance(part, list) else ()
        if any([isinstance(item, torch.Tensor) for item in inner]):
            return True
    return False


def checked_index(index: torch.Tensor, size: Any, where: Any = None) -> torch.Tensor:
    """Make a negative `index` count from the front, and reject one that is out of range, as torch does."""
    size = scalar_tensor(size, index.device)
    inside = (index >= -size) & (index < size)
    require(inside if where is None else inside | ~where, "index out of range")
    return torch.where(inside, torch.where(index < 0, index + size, index), torch.zeros_like(index))


def slice_bound(given: Any, default: Any, size: torch.Tensor) -> torch.Tensor:
    if given is None:
        return default
    place = scalar_tensor(given, size.device).to(torch.int64)
    return torch.minimum(torch.where(place < 0, place + size, place).clamp(min=0), size)


def _sliced(data: torch.Tensor, axis: int, count: Any, part: slice) -> tuple[torch.Tensor, Any]:
    """Slice `data` by bounds from tensors. Return the padded result and its length."""
    capacity, step = data.shape[axis], 1 if part.step is None else part.step
    size = scalar_tensor(capacity if count is None else count, data.device)
    start = slice_bound(part.start, torch.zeros_like(size), size)
    length = (slice_bound(part.stop, size, size) - start).clamp(min=0)
    from_front = part.start is None or not isinstance(part.start, Number) and part.start == 0
    width = None if part.stop is None else distance(0 if part.start is None else part.start, part.stop)
    if part.stop is None and not isinstance(part.start, Number) and not from_front and part.start < 0:
        width = -part.start
    # A start below zero with a stop above it can only shorten the slice, so a positive width bounds it.
    window = width is not None and width > 0
    new_capacity = torch.sym_min(width, capacity) if window else capacity
    if step != 1:
        length, new_capacity = (length + step - 1) // step, (new_capacity + step - 1) // step
    whole = from_front and step == 1
    cut = (part.stop.tensor, capacity) if whole and count is None and isinstance(part.stop, Number) else None
    if not whole or window:
        index = start + torch.arange(new_capacity, device=data.device) * step
        data = data.index_select(axis, index.clamp(max=capacity - 1))
    return data, SliceLength(length, new_capacity, cut, window)


def _basic(source: Any, parts: list[Any], key: Any) -> tuple[Any, list[Any]]:
    """Apply integers, slices and new axes. Return the result, and the index tensors that remain for its axes."""
    data, given = data_of(source), counts_of(source)
    counts: list[Any] = []
    remaining: list[Any] = []
    copied = False
    for part in parts:
        axis = len(counts)
        if part is None:
            data = data.unsqueeze(axis)
            counts.append(None)
            remaining.append(_FULL_SLICE)
        elif is_tensor_like(part) or is_full_slice(part):
            counts.extend([given.pop(0) for _ in range(part.dim() if is_mask(part) else 1)])
            remaining.append(part)
        elif isinstance(part, slice):
            count = given.pop(0)
            if count is None and not holds_proxy(part):
                data = data[(*[_FULL_SLICE] * axis, part)]
            else:
                data, count = _sliced(data, axis, count, part)
                copied = True
            counts.append(count)
            remaining.append(_FULL_SLICE)
        else:
            count = given.pop(0)
            if count is None and not isinstance(part, Number):
                data = data.select(axis, part)
            else:
                index = scalar_tensor(part, data.device).to(torch.int64)
                index = checked_index(index, data.shape[axis] if count is None else count)
                data = data.index_select(axis, index.reshape(1)).squeeze(axis)
                copied = True
    return padded(data, counts, (source, key)) if copied else view_of(source, data, counts), remaining


def _without_masks(source: Any, parts: list[Any]) -> list[Any]:
    expanded: list[Any] = []
    for part in parts:
        if not is_mask(part):
            expanded.append(part)
            continue
        for mine, theirs in zip(part.shape, source.shape[len(expanded) :], strict=False):
            if mine is not theirs:
                equal = mine.__eq__(theirs) if isinstance(mine, Number) else theirs == mine
                require(equal.tensor if isinstance(equal, Number) else equal, "the mask does not match the tensor")
        expanded.extend(true_coordinates(part))
    return expanded


def _advanced(source: Any, parts: list[Any]) -> Any:
    parts = _without_masks(source, parts)
    axes = [axis for axis, part in enumerate(parts) if is_tensor_like(part)]
    if not axes:
        return source
    own = counts_of(source)
    indices, index_counts = broadcast_data([parts[axis] for axis in axes])
    key = [_FULL_SLICE] * (axes[-1] + 1)
    for axis, index in zip(axes, indices, strict=True):
        if own[axis] is not None:
            # The pads of an index are zero, which is out of range only if the axis is empty.
            used = None if isinstance(parts[axis], torch.Tensor) else _any_values(index_counts)
            index = checked_index(index, own[axis], used)
        key[axis] = index
    others = [count for axis, count in enumerate(own) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return padded(data_of(source)[tuple(key)], others[:first] + index_counts + others[first:])


def _any_values(counts: list[Any]) -> Any:
    size = size_product([count for count in counts if count is not None])
    return size.tensor > 0 if isinstance(size, Number) else None


def subscripted(source: Any, key: Any) -> Any:
    if not isinstance(source, Padded) and not _depends_on_values(key):
        return source[key]
    if any([statically_known_true(size == 0) for size in data_of(source).shape]):
        return DECLINED
    source = torchax_indexable(torchax_tensor(source))
    parts = normal_key(key, source)
    return DECLINED if parts is None else _advanced(*_basic(source, parts, key))


def _getitem(operation: Operation) -> Any:
    source, key = operation.args
    return subscripted(source.operand() if isinstance(source, Operand) else source, key)


def _setitem(operation: Operation) -> Any:
    target, key, value = operation.args
    value = value.operand() if isinstance(value, Operand) else value
    if isinstance(value, Number):
        value = value.tensor.to(target.dtype)
    if not isinstance(target, Padded) and not isinstance(value, Padded) and not _depends_on_values(key):
        return operation.run(target, key, value)
    parts = normal_key(key, target)
    data = data_of(target)
    if parts is None or any([statically_known_true(size == 0) for size in data.shape]):
        return DECLINED
    if not is_tensor_like(value):
        value = torch.full((), value, dtype=data.dtype, device=data.device)
    result = _assigned(target, parts, value.to(data.dtype))
    if result is DECLINED:
        return DECLINED
    if isinstance(target, Padded):
        target.overwrite(Padded(result, target.counts))
    else:
        target.copy_(result)
    return None


def _assigned(target: Any, parts: list[Any], value: Any) -> Any:
    """Return the data of `target` after the assignment: number its rows, index the numbers, and scatter there."""
    data, counts = data_of(target), counts_of(target)
    if value.dim() == 0 and is_mask(parts[0]) and not holds_proxy((target, parts)):
        if all([is_full_slice(part) for part in parts[1:]]):
            return torch.where(
                parts[0].reshape([*parts[0].shape] + [1] * (len(parts) - 1)), value.to(data.device), data
            )
    lead = data.dim()
    while lead > 1 and is_full_slice(parts[-1]) and counts[lead - 1] is None:
        lead, parts = lead - 1, parts[:-1]
    rows, row_shape = size_product(data.shape[:lead]), list(data.shape[lead:])
    # Rows count from one, so that the zeros in the pads all name a spare row.
    numbers = torch.arange(1, rows + 1, device=data.device).reshape(data.shape[:lead])
    places = _advanced(*_basic(padded(numbers, counts[:lead]), parts, None))
    index = data_of(places)
    positions = index.reshape([*index.shape] + [1] * len(row_shape)).expand([*index.shape, *row_shape])
    values = conformed(value.to(data.device), rewrapped(positions, counts_of(places) + [None] * len(row_shape)))
    table = torch.cat(
        [torch.zeros([1, *row_shape], dtype=data.dtype, device=data.device), data.reshape([rows, *row_shape])]
    )
    return table.index_put((index.reshape(-1),), values.reshape([-1, *row_shape]))[1:].reshape(data.shape)


def along_axis(source: Any, axis: int, part: Any) -> Any:
    """Compute `source[:, ..., :, part]`, with `part` at `axis`."""
    return subscripted(source, (*[_FULL_SLICE] * (axis % source.dim()), part))


def _select(operation: Operation) -> Any:
    """Handle `select` and `index_select`."""
    source, axis, index = operation.args[0], operation.argument(1, "dim"), operation.argument(2, "index")
    if operation.name == "index_select" and index.dim() == 0:
        index = index.reshape(1)
    return along_axis(source, axis, index) if holds_proxy((source, index)) or operation.name == "select" else DECLINED


def _narrow(operation: Operation) -> Any:
    source, axis = operation.args[0], operation.argument(1, "dim")
    start, length = as_size(operation.argument(2, "start")), as_size(operation.argument(3, "length"))
    if not holds_proxy((source, start, length)):
        return DECLINED
    size = scalar_tensor(source.shape[axis], source.device)
    first = scalar_tensor(start, source.device)
    first = Number(torch.where(first < 0, first + size, first))
    stop = first + length
    require((first.tensor >= 0) & (stop.tensor >= first.tensor) & (stop.tensor <= size), "narrow is out of range")
    if isinstance(length, Number):
        return along_axis(source, axis, slice(first, stop))
    return along_axis(source, axis, first.tensor + torch.arange(length, device=source.device))


def _masked_select(operation: Operation) -> Any:
    datas, counts = broadcast_data([operation.args[0], operation.argument(1, "mask")])
    values, mask = torch.broadcast_tensors(*datas)
    return subscripted(values.reshape(-1), data_of(padded(mask, counts)).reshape(-1))


INDEXING_HANDLERS = {
    "getitem": _getitem,
    "setitem": _setitem,
    "select": _select,
    "index_select": _select,
    "narrow": _narrow,
    "masked_select": _masked_select,
}
