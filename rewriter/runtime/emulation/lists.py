"""Python lists that come from tensors. One of fixed length is a real list of `Number`s; the rest are `RaggedList`s."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.tracers import is_abstract, under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.compaction import compacted, true_places
from rewriter.runtime.emulation.constructors import device_in, stacked_numbers
from rewriter.runtime.emulation.dispatch import DECLINED, Operand, Operation, require
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.number import PYTHON_NUMBERS, Number, read_number, scalar_tensor, widened
from rewriter.runtime.emulation.padded import Padded, counts_of, rewrapped
from rewriter.runtime.emulation.predicates import truth


class RaggedList(Operand):
    """A list whose length depends on data: either `entries`, or the rows of the ragged tensor `source`.

    A set is one that is not `ordered`.
    """

    precedence = 2
    is_list = True

    def __init__(self, entries: Any = None, source: Any = None, ordered: bool = True) -> None:
        self.entries = entries
        self.source = source
        self.ordered = ordered

    def parts(self) -> tuple[Any, ...]:
        return (self.entries, self.source, self.ordered)

    @property
    def device(self) -> Any:
        return self.entries[0].present.device if self.source is None else self.source.device

    def plain(self) -> Any:
        if under_jax():
            raise Untraceable("the length of a list depends on data")
        if self.source is None:
            return [entry.value for entry in self.entries if entry.present]
        values = self.source.plain().tolist()
        return values if self.ordered else set(values)

    def type_example(self) -> Any:
        return [] if self.ordered else set()

    def slots(self) -> list[Entry]:
        if not self.ordered:
            raise Untraceable("the order of a set of tensor values is needed; sort it first")
        if self.source is None:
            return list(self.entries)
        return [Entry(row.present, listed(row.value)) for row in row_entries(self.source)]

    def holds_numbers(self) -> bool:
        return self.source is not None or are_numbers([entry.value for entry in self.entries])

    def packed(self) -> Padded:
        if self.source is not None:
            return self.source
        values = stacked_numbers([entry.value for entry in self.entries], self.device)
        return compacted(values, 0, torch.stack([entry.present for entry in self.entries]), [None] * values.dim())

    def operand(self) -> Any:
        return self.packed() if self.ordered and self.holds_numbers() else self.slots()

    def length(self) -> Number:
        if self.source is not None:
            return self.source.counts[0]
        return Number(torch.stack([entry.present for entry in self.entries]).sum(), len(self.entries))

    def has_member(self, item: Any) -> Any:
        return Number(count_in(self, item).tensor > 0)

    def as_test(self) -> Any:
        return self.length().tensor > 0

    def combine(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if name == "add" and all([isinstance(side, (list, RaggedList)) for side in operands]):
            return RaggedList(entries_of(operands[0], self.device) + entries_of(operands[1], self.device))
        return function(*[side.plain() if isinstance(side, RaggedList) else side for side in operands])

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Any) -> None:
        self.entries, self.source = self.slots() + entries_of(items, self.device), None

    def __iadd__(self, items: Any) -> RaggedList:
        self.extend(items)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.plain()[key]

    def __iter__(self) -> Any:
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.plain())


def are_numbers(items: Any) -> bool:
    return all([isinstance(item, (Number, *PYTHON_NUMBERS)) for item in items])


def row_entries(source: Padded) -> list[Entry]:
    inside = (torch.arange(source.data.shape[0], device=source.device) < source.counts[0].tensor).unbind(0)
    return [
        Entry(flag, rewrapped(row, source.counts[1:])) for flag, row in zip(inside, source.data.unbind(0), strict=True)
    ]


def is_ragged_sequence(value: Any) -> bool:
    return isinstance(value, RaggedList) or isinstance(value, Padded) and value.counts[0] is not None


def entries_of(items: Any, device: Any) -> list[Entry]:
    if is_ragged_sequence(items):
        return items.slots() if isinstance(items, RaggedList) else row_entries(items)
    return [Entry(scalar_tensor(True, device), item) for item in items]


def listed(source: Any) -> Any:
    """Compute `source.tolist()`."""
    if source.dim() == 0:
        return read_number(source)
    if counts_of(source)[0] is not None:
        return RaggedList(source=Padded(widened(source.data), source.counts, members=source.members))
    if source.dim() == 1:
        return [Number(item) for item in widened(source).unbind(0)]
    return [listed(row) for row in source.unbind(0)]


def _matches(items: Any, value: Any) -> torch.Tensor:
    if isinstance(items, torch.Tensor):
        return widened(items) == scalar_tensor(as_size(value), items.device)
    if isinstance(items, RaggedList) and items.source is not None and items.source.dim() == 1:
        return (items.source == value).data
    device = device_in([items, value])
    if isinstance(items, (list, tuple)) and are_numbers([*items, as_size(value)]):
        return stacked_numbers(items, device) == scalar_tensor(as_size(value), device)
    entries = entries_of(items, device)
    return torch.stack([entry.present & _as_flag(truth(entry.value == value), device) for entry in entries])


def _as_flag(taken: Any, device: Any) -> torch.Tensor:
    return scalar_tensor(taken, device) if isinstance(taken, bool) else taken


def index_in(items: Any, value: Any, start: Any = 0, stop: Any = None) -> Number:
    """Compute `items.index(value, start, stop)`."""
    if isinstance(items, RaggedList) and items.source is None and items.holds_numbers():
        items = RaggedList(source=items.packed())
    found = _matches(items, value)
    places = torch.arange(found.shape[0], device=found.device)
    size = scalar_tensor(items.length() if isinstance(items, RaggedList) else found.shape[0], found.device)
    first, last = [
        scalar_tensor(as_size(edge), found.device) for edge in (start, found.shape[0] if stop is None else stop)
    ]
    found = found & (places >= torch.where(first < 0, first + size, first))
    found = found & (places < torch.where(last < 0, last + size, last))
    require(found.any(), "the value is not in the list")
    if isinstance(items, torch.Tensor):  # Its length is unbounded.
        return Number((found.cumsum(0) == 0).sum())
    return Number(true_places(found).data[0].clone(), found.shape[0])


def count_in(items: Any, value: Any) -> Number:
    """Compute `items.count(value)`."""
    found = _matches(items, value)
    return Number(found.sum(), None if isinstance(items, torch.Tensor) else found.shape[0])


def _item(operation: Operation) -> Any:
    source = operation.args[0]
    if source.dtype.is_complex:
        return DECLINED
    if not isinstance(source, Padded):
        return read_number(source) if is_abstract(source) else DECLINED
    require(source.numel().tensor == 1, "only a tensor with one element is a number")
    return read_number(source.data.reshape(-1)[0])


def _tolist(operation: Operation) -> Any:
    source = operation.args[0]
    is_traced = isinstance(source, Padded) or is_abstract(source)
    return listed(source) if is_traced and not source.dtype.is_complex else DECLINED


LIST_HANDLERS = {"item": _item, "tolist": _tolist}
