"""Loops and comprehensions over sequences of data-dependent length: unrolled to the capacity, under guards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rewriter.runtime.core.lengths import real_size
from rewriter.runtime.core.tracers import is_tracing
from rewriter.runtime.emulation.control import run_if
from rewriter.runtime.emulation.dispatch import Operand, allows_real_sizes, holds_proxy, proxies_in, require
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.known import KnownTensor
from rewriter.runtime.emulation.lists import RaggedList, entries_of, is_ragged_sequence
from rewriter.runtime.emulation.number import Number, distance, scalar_tensor
from rewriter.runtime.emulation.padded import Padded
from rewriter.runtime.emulation.predicates import truth
from rewriter.runtime.emulation.stream_loops import for_each
from rewriter.runtime.emulation.streams import Records, Rows, Stream, as_stream, enumerate_stream

_MAX_UNROLLED = 128


def masked_iter(items: Any, within: Any = None) -> Iterable[tuple[Any, Any]]:
    """Iterate over `items` as pairs `(present, item)`. `present` is `True`, or for a padded item a traced flag.

    `within` is a container that each item indexes, or its size. It bounds the values that `unique` can have found.
    """
    items = _as_sequence(items)
    if not is_ragged_sequence(items):
        return ((True, item) for item in items)
    source = items.source if isinstance(items, RaggedList) and items.ordered else items
    mask = _candidates(source, within) if isinstance(source, Padded) else None
    if mask is None and isinstance(source, Padded) and _is_too_long(source.data.shape[0]):
        return ((True, item) for item in items.plain())
    if mask is None:
        return [(entry.present, entry.value) for entry in entries_of(items, items.device)]
    # Each iteration gets a constant, so that it holds one expert and not a choice among all of them.
    known = [KnownTensor(value, source.dim() - 1, source.device) for value in range(mask.shape[0])]
    return list(zip(mask.unbind(0), [item.tolist() for item in known] if source is not items else known, strict=True))


def _is_too_long(capacity: Any) -> bool:
    """Return whether plain torch.compile should break the graph, rather than spend minutes on unrolling."""
    return torch.compiler.is_dynamo_compiling() and not allows_real_sizes() and capacity > _MAX_UNROLLED


def _limit(within: Any) -> Any:
    if isinstance(within, (list, tuple, torch.nn.ModuleList, torch.nn.ParameterList, torch.Tensor)):
        return len(within)
    return within if isinstance(within, (int, torch.SymInt)) else None


def _candidates(source: Padded, within: Any) -> Any:
    if source.members is not True:
        return source.members
    limit = _limit(within)
    if limit is None:
        return None
    values = source.reshape(-1)
    require((values.data >= 0) & (values.data < limit), "index out of range")
    return (values[:, None] == torch.arange(limit, device=source.device)).any(0)


def appended(items: Any, taken: Any, item: Any) -> Any:
    """Append `item` to `items` if `taken` holds, and return the list: a proxy if `taken` is traced."""
    taken = truth(taken)
    if not isinstance(taken, bool):
        return RaggedList([*entries_of(items, taken.device), Entry(taken, item)])
    if taken:
        items.append(item)
    return items


def collect(
    items: Any,
    element: Callable[..., Any],
    test: Any = None,
    *,
    within: Any = None,
    spread: bool = False,
    lazy: bool = False,
    draws: bool = False,
) -> Any:
    """Return `[element(item) for item in items if test(item)]`, or a proxy if tensor values decide its length.

    With `spread`, each item is unpacked into arguments. With `lazy`, eager mode gives a generator.
    """
    if not is_tracing() and not isinstance(items, Operand):
        given = (tuple(item) if spread else (item,) for item in items)
        values = (element(*arguments) for arguments in given if test is None or test(*arguments))
        return values if lazy else list(values)

    def body(item: Any, result: Any, present: Any = True) -> tuple[Any]:
        arguments = tuple(item) if spread else (item,)
        if test is not None and present is True:
            present = truth(test(*arguments))
        elif test is not None:
            present = present & run_if(present, lambda *given: truth(test(*given)), arguments)
        if present is not False:
            value = element(*arguments) if present is True else run_if(present, element, arguments)
            result = appended(result, present, value)
        return (result,)

    if isinstance(items, Stream):
        return for_each(items, body, ([],), grows=(0,), draws=draws)[0]
    collected: Any = []
    for present, item in masked_iter(items, within):
        (collected,) = body(item, collected, present)
    return collected


def _compact_entries(items: Any, device: Any) -> list[Entry]:
    """Return entries of which the present ones come first, so that an entry's position is its index."""
    if isinstance(items, RaggedList) and items.source is None:
        if not items.holds_numbers():
            return entries_of(items.plain(), device)
        items = RaggedList(source=items.packed())
    return entries_of(items, device)


def _as_sequence(items: Any) -> Any:
    return items.as_sequence() if isinstance(items, Operand) else items


def zipped(*sequences: Any, **options: Any) -> Any:
    sequences = tuple([_as_sequence(items) for items in sequences])
    streams = [items for items in sequences if isinstance(items, Stream)]
    if streams:
        records = Records([as_stream(items, streams[0].device) for items in sequences])
        if options.get("strict"):
            for column in records.columns:
                require(column.length == records.length, "zip() arguments differ in length")
        return records
    ragged = [items for items in sequences if is_ragged_sequence(items)]
    if not ragged:
        return zip(*sequences, strict=options.get("strict", False))
    columns = [_compact_entries(items, ragged[0].device) for items in sequences]
    if options.get("strict"):
        lengths = torch.stack([torch.stack([entry.present for entry in column]).sum() for column in columns])
        require(lengths == lengths[0], "zip() arguments differ in length")
    rows = zip(*columns, strict=False)
    return RaggedList(
        [Entry(torch.stack([e.present for e in row]).all(), tuple([e.value for e in row])) for row in rows]
    )


def enumerated(items: Any, start: Any = 0) -> Any:
    items = _as_sequence(items)
    if isinstance(items, Stream):
        return enumerate_stream(items, start)
    if not is_ragged_sequence(items):
        return [(start + place, item) for place, item in enumerate(items)]
    entries = entries_of(items, items.device)
    places: Any = range(len(entries))
    if isinstance(items, RaggedList) and items.source is None:
        before = torch.stack([entry.present for entry in entries]).to(torch.int64).cumsum(0) - 1
        places = [Number(place, len(entries)) for place in before.clamp(min=0).unbind(0)]
    return RaggedList([Entry(e.present, (start + place, e.value)) for place, e in zip(places, entries, strict=True)])


def traced_range(*bounds: Any, within: Any = None) -> Any:
    """Return `range(*bounds)`, or while tracing a proxy if a bound comes from a tensor.

    To be unrolled, it needs a static limit: a known width, the bound of a size, or the container `within`.
    """
    bounds = tuple([as_size(bound) for bound in bounds])
    if not holds_proxy(bounds):
        return range(*bounds)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    device = proxies_in(bounds)[0].tensor.device
    limit = stop.bound if isinstance(stop, Number) else stop
    if isinstance(stop, Number) and limit is None and step == 1 and _limit(within) is not None:
        limit = _limit(within)
        require((stop.tensor <= limit) | (stop.tensor <= scalar_tensor(start, device)), "index out of range")
    if not isinstance(step, Number) and distance(start, stop) is not None:
        return [start + offset for offset in range(0, distance(start, stop), step)]
    if limit is None and not isinstance(step, Number) and step > 0 and allows_real_sizes():
        first = scalar_tensor(start, device)
        count = ((scalar_tensor(stop, device) - first + (step - 1)) // step).clamp(min=0)
        return Rows(torch.arange(real_size(count), device=device) * step + first, True)
    if limit is None or isinstance(step, Number) or step < 0 or isinstance(start, Number) and step != 1:
        return range(*[bound.real() if isinstance(bound, Number) else bound for bound in bounds])
    first, last = scalar_tensor(start, device), scalar_tensor(stop, device)
    if isinstance(start, Number):
        require(first >= 0, "a range of tensor values starts below zero")
    values = range(0 if isinstance(start, Number) else start, limit, step)
    return RaggedList([Entry((first <= value) & (last > value), value) for value in values]) if values else []
