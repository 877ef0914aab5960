"""Python sequences whose length has no static bound. Each computes its item at an index that is a tensor.

`stream_loops` runs a loop over one inside the graph. Under fullgraph and export their tensors have real sizes. Under
jax they are padded, and each stream has a `capacity`: the most items that it can have.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.lengths import real_size
from rewriter.runtime.core.tracers import is_abstract, under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.constructors import stacked_numbers
from rewriter.runtime.emulation.dispatch import (
    Deferred,
    Operation,
    allows_real_sizes,
    perform,
    realize,
    require,
)
from rewriter.runtime.emulation.formulas import Formula
from rewriter.runtime.emulation.indexing import along_axis, as_size, checked_index
from rewriter.runtime.emulation.joining import JOINING_HANDLERS
from rewriter.runtime.emulation.lists import LIST_HANDLERS, RaggedList, are_numbers, listed
from rewriter.runtime.emulation.number import Number, scalar_tensor, widened
from rewriter.runtime.emulation.padded import Padded, data_of, is_tensor_like
from rewriter.runtime.emulation.structure import is_unbacked_dim

_UNBOUNDED = "the length of a list depends on data and has no known bound"


class Stream(Deferred):
    """A list of unbounded length. `length` is a 0-d int64 tensor."""

    precedence = 2
    length: torch.Tensor

    def at(self, index: torch.Tensor) -> Any:
        raise NotImplementedError

    def joined(self, axis: int, stack: bool) -> torch.Tensor:
        """Compute `torch.cat` or `torch.stack` of the items."""
        raise Untraceable(f"{_UNBOUNDED}, and its items cannot be joined along axis {axis}")

    def capacity(self) -> int:
        raise Untraceable(_UNBOUNDED)

    def followed_by(self, other: Any) -> Stream:
        raise Untraceable(f"{_UNBOUNDED}, and it grows by items of another form")

    @property
    def device(self) -> Any:
        return self.length.device

    def plain(self) -> Any:
        raise Untraceable(f"{_UNBOUNDED}, and it reached code that needs its items one by one")

    def type_example(self) -> Any:
        return []

    def as_test(self) -> Any:
        return self.length > 0

    def intercept(self, operation: Operation) -> Any:
        if operation.name in ("cat", "concat", "concatenate", "stack") and operation.argument(0, "tensors") is self:
            require(self.length > 0, f"{operation.name} of an empty list")
            return self.joined(operation.argument(1, "dim", 0), operation.name == "stack")
        given = {name: item.operand() if item is self else item for name, item in operation.kwargs.items()}
        if self.operand() is self or not any([item is self for item in operation.kwargs.values()]):
            return self.plain()
        return perform(operation.name, operation.function, operation.args, given)

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        return concatenate_streams(operands[0], operands[1], self.device) if name == "add" else self.plain()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self.plain()
        return self.at(checked_index(scalar_tensor(as_size(key), self.device), Number(self.length)))

    def __iter__(self) -> Any:
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.plain())

    def append(self, item: Any) -> None:
        self.plain()


def row_at(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return values.index_select(0, index.reshape(1)).squeeze(0)


class Rows(Stream):
    """The rows of `values`: as tensors, or with `as_numbers` as `tolist` gives them."""

    def __init__(self, values: torch.Tensor, as_numbers: bool) -> None:
        self.values = values
        self.as_numbers = as_numbers
        self.length = scalar_tensor(values.shape[0], values.device)

    def parts(self) -> tuple[Any, ...]:
        return (self.values, self.as_numbers)

    def operand(self) -> Any:
        return self.values if self.as_numbers else self

    def capacity(self) -> int:
        return super().capacity() if isinstance(self.values, Formula) else data_of(self.values).shape[0]

    def at(self, index: torch.Tensor) -> Any:
        row = row_at(self.values, index)
        return listed(row) if self.as_numbers else row

    def joined(self, axis: int, stack: bool) -> torch.Tensor:
        axis %= self.values.dim() - (0 if stack else 1)
        moved = self.values.movedim(0, axis).clone(memory_format=torch.contiguous_format)
        return moved if stack else moved.flatten(axis, axis + 1)

    def followed_by(self, other: Any) -> Stream:
        if not isinstance(other, Rows) or other.as_numbers != self.as_numbers:
            return super().followed_by(other)
        return Rows(torch.cat([self.values, other.values]), self.as_numbers)


class Pieces(Stream):
    """`torch.split(data, sizes, axis)`."""

    def __init__(self, data: torch.Tensor, sizes: torch.Tensor, axis: int) -> None:
        self.data = data
        self.sizes = sizes
        self.axis = axis % data.dim()
        self.length = scalar_tensor(sizes.shape[0], sizes.device)

    def parts(self) -> tuple[Any, ...]:
        return (self.data, self.sizes, self.axis)

    def capacity(self) -> int:
        return data_of(self.sizes).shape[0]

    def at(self, index: torch.Tensor) -> Any:
        size, end = row_at(self.sizes, index), row_at(self.sizes.cumsum(0), index)
        if under_jax():
            return along_axis(self.data, self.axis, slice(Number(end - size), Number(end)))
        places = torch.arange(real_size(size), device=self.device) + (end - size)
        return self.data.index_select(self.axis, places.to(self.data.device))

    def joined(self, axis: int, stack: bool) -> torch.Tensor:
        if stack or axis % self.data.dim() != self.axis:
            return super().joined(axis, stack)
        return self.data.clone(memory_format=torch.contiguous_format)

    def followed_by(self, other: Any) -> Stream:
        if not isinstance(other, Pieces) or other.axis != self.axis:
            return super().followed_by(other)
        return Pieces(torch.cat([self.data, other.data], self.axis), torch.cat([self.sizes, other.sizes]), self.axis)


class Records(Stream):
    """`zip(*columns)`. With `as_lists` each item is a list, not a tuple."""

    def __init__(self, columns: Any, as_lists: bool = False) -> None:
        self.columns = tuple(columns)
        self.as_lists = as_lists
        self.length = torch.stack([column.length for column in self.columns]).min()

    def parts(self) -> tuple[Any, ...]:
        return (self.columns, self.as_lists)

    def capacity(self) -> int:
        return min([column.capacity() for column in self.columns])

    def at(self, index: torch.Tensor) -> Any:
        items = [column.at(index) for column in self.columns]
        return items if self.as_lists else tuple(items)

    def followed_by(self, other: Any) -> Stream:
        if not isinstance(other, Records) or len(other.columns) != len(self.columns):
            return super().followed_by(other)
        pairs = zip(self.columns, other.columns, strict=True)
        return Records([ours.followed_by(theirs) for ours, theirs in pairs], self.as_lists)


class Repeated(Stream):
    """`[constant] * length`. Where `is_lost`, the items had a form that no buffer can hold, and cannot be read."""

    def __init__(self, constant: Any, length: torch.Tensor, is_lost: bool = False) -> None:
        self.constant = constant
        self.length = length
        self.is_lost = is_lost

    def parts(self) -> tuple[Any, ...]:
        return (self.constant, self.length, self.is_lost)

    def at(self, index: torch.Tensor) -> Any:
        return self.plain() if self.is_lost else self.constant


class StreamSlice(Stream):
    """`items[start : start + length]`."""

    def __init__(self, items: Stream, start: torch.Tensor, length: torch.Tensor) -> None:
        self.items = items
        self.start = start
        self.length = length

    def parts(self) -> tuple[Any, ...]:
        return (self.items, self.start, self.length)

    def capacity(self) -> int:
        return self.items.capacity()

    def at(self, index: torch.Tensor) -> Any:
        return self.items.at(self.start + index)


class StreamGroups(Stream):
    """`items`, cut before each of `starts`."""

    def __init__(self, items: Stream, starts: torch.Tensor) -> None:
        self.items = items
        self.starts = starts
        self.length = scalar_tensor(starts.shape[0], starts.device)

    def parts(self) -> tuple[Any, ...]:
        return (self.items, self.starts)

    def capacity(self) -> int:
        return self.items.capacity()

    def at(self, index: torch.Tensor) -> Any:
        start = row_at(self.starts, index)
        end = row_at(torch.cat([self.starts, self.items.length.reshape(1)]), index + 1)
        return StreamSlice(self.items, start, end - start)


def has_streams() -> bool:
    """Return whether the tracer can run a loop over a stream. Plain torch.compile breaks the graph instead."""
    return allows_real_sizes() or under_jax()


def as_stream_data(tensor: Any) -> Any:
    """Return `tensor` as a stream holds it: padded under jax, and with its real size elsewhere."""
    return tensor if under_jax() else realize(tensor)


def as_stream(items: Any, device: Any) -> Stream:
    if isinstance(items, Stream):
        return items
    if is_tensor_like(items) or isinstance(items, Formula):
        return Rows(as_stream_data(items), False)
    if isinstance(items, RaggedList) and items.ordered and items.holds_numbers():
        return Rows(as_stream_data(items.packed()), True)
    items = list(items)
    if items and all([type(item) is int for item in items]):
        return Rows(torch.tensor(items, device=device), True)
    if items and are_numbers(items):
        return Rows(stacked_numbers(items, device), True)
    if items and all([isinstance(item, (tuple, list)) for item in items]):
        columns = [as_stream(column, device) for column in zip(*items, strict=True)]
        return Records(columns, isinstance(items[0], list))
    if items and all([is_tensor_like(item) for item in items]):
        return Rows(torch.stack(realize(items)), False)
    raise Untraceable(f"{_UNBOUNDED}, and it meets a list of objects that no tensor can hold")


def enumerate_stream(items: Stream, start: Any) -> Stream:
    places = torch.arange(items.capacity() if under_jax() else real_size(items.length), device=items.device)
    places = places + scalar_tensor(start, items.device)
    return Records([Rows(places, True), items])


def concatenate_streams(first: Any, second: Any, device: Any) -> Stream:
    """Compute `first + second`, for two lists of which one is a stream."""
    sides: Any = [side for side in (first, second) if not isinstance(side, (list, tuple)) or len(side) > 0]
    if len(sides) == 1:
        return sides[0]
    axes = [side.axis for side in sides if isinstance(side, Pieces)]
    first, second = [_as_pieces(side, axes[0]) if axes else as_stream(side, device) for side in sides]
    return first.followed_by(second)


def _as_pieces(items: Any, axis: int) -> Stream:
    if isinstance(items, Stream):
        return items
    tensors = realize(list(items))
    sizes = torch.stack([scalar_tensor(tensor.shape[axis], tensor.device) for tensor in tensors])
    return Pieces(torch.cat(tensors, axis), sizes, axis)


def long_list(tensor: Any) -> Any:
    """Return `tensor.tolist()`, or while tracing a proxy over which a loop runs without being unrolled."""
    if (isinstance(tensor, Padded) or is_abstract(tensor)) and has_streams():
        return Rows(widened(as_stream_data(tensor)), True)
    return realize(tensor).tolist()


def _has_unbacked_length(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and is_unbacked_dim(value, 0)


def _tolist_of_any_length(operation: Operation) -> Any:
    source = operation.args[0]
    return long_list(source) if _has_unbacked_length(source) else LIST_HANDLERS["tolist"](operation)


def _split_into_any_number(operation: Operation) -> Any:
    sizes = operation.argument(1, "split_size_or_sections", operation.kwargs.get("split_size"))
    if isinstance(sizes, Padded) and under_jax() and sizes.dim() == 1 and sizes.counts[0] is not None:
        return Pieces(operation.args[0], sizes, operation.argument(2, "dim", 0))
    if isinstance(sizes, Padded) and allows_real_sizes():
        sizes = sizes.plain()
    if not _has_unbacked_length(sizes):
        return JOINING_HANDLERS["split"](operation)
    data, axis = realize(operation.args[0]), operation.argument(2, "dim", 0)
    require((sizes >= 0).all() & (sizes.sum() == data.shape[axis]), "the split sizes do not add up to the size")
    return Pieces(data, sizes, axis)


STREAM_HANDLERS = {
    "tolist": _tolist_of_any_length,
    **dict.fromkeys(("split", "split_with_sizes"), _split_into_any_number),
}
