"""Loops over a stream, as `torch.while_loop`. What they append goes into buffers, which become streams again.

A buffer needs its size first. An iteration that is traced and never run shows the form of the items. Where that does
not give their total size, one loop measures them before another stores them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.branches import private_copy
from rewriter.runtime.core.lengths import real_size
from rewriter.runtime.core.tracers import under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.branches import on_copies, when, written_back
from rewriter.runtime.emulation.compaction import true_places
from rewriter.runtime.emulation.control import Arm, run_if, run_while
from rewriter.runtime.emulation.dispatch import realize, require
from rewriter.runtime.emulation.formula_streams import Formulas
from rewriter.runtime.emulation.formulas import Formula, term_of
from rewriter.runtime.emulation.joining import Entry
from rewriter.runtime.emulation.lists import RaggedList, entries_of
from rewriter.runtime.emulation.loops import carried_like, in_graph_form
from rewriter.runtime.emulation.number import PYTHON_NUMBERS, Number, scalar_tensor
from rewriter.runtime.emulation.padded import Padded, data_of, is_tensor_like, padded, ragged_axes, same_count
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.streams import (
    Pieces,
    Records,
    Repeated,
    Rows,
    Stream,
    StreamGroups,
    concatenate_streams,
)
from rewriter.runtime.emulation.structure import Constant, is_unbacked_dim, put_together, take_apart

Form = tuple[Any, ...]
"""How an item is stored: `("numbers",)`, `("rows",)`, `("pieces", axis)`, `("tuple", forms)`, `("list", forms)`,
`("term", layout, count)`, `("constant", value)` or `("lost",)`. The first three are leaves, and each has a buffer. A
term has `count` leaves of rows."""


def for_each(
    items: Any,
    turn: Arm,
    carried: Sequence[Any] = (),
    *,
    grows: Sequence[int] = (),
    mutates: Sequence[int] = (),
    draws: bool = False,
) -> tuple[Any, ...]:
    """Replace `carried` by `turn(item, *carried)` for each item, in the graph if tensor values decide their number.

    `grows` holds the positions of the lists that the body only appends to, `mutates` those that it changes otherwise.
    """
    carried = tuple(carried)
    if isinstance(items, Stream):
        return (_PaddedLoop if under_jax() else _GraphLoop)(items, turn, carried, grows, mutates, draws).results()
    if isinstance(items, RaggedList):
        for entry in items.slots():
            carried = _guarded_iteration(entry, turn, carried, grows, mutates, draws)
        return carried
    for item in items:
        carried = turn(item, *carried)
    return carried


def _guarded_iteration(
    entry: Entry, body: Arm, carried: Sequence[Any], grows: Sequence[int], mutates: Sequence[int], draws: bool
) -> tuple[Any, ...]:
    """Run one iteration of an unrolled loop, for an item that may be absent."""

    def arm(*values: Any) -> Any:
        return body(entry.value, *[[] if place in grows else value for place, value in enumerate(values)])

    given = [None if place in grows else value for place, value in enumerate(carried)]
    stepped, results = when(entry.present, arm, given, mutates=mutates, draws=draws), []
    for place, (new, old) in enumerate(zip(stepped, carried, strict=True)):
        if place in grows:
            device = entry.present.device
            added = [Entry(entry.present & item.present, item.value) for item in entries_of(new, device)]
            results.append(extended(old, RaggedList(added)) if added else old)
        else:
            is_written_back = place in mutates and not isinstance(old, (Number, *PYTHON_NUMBERS))
            results.append(old if is_written_back else select(entry.present, new, old))
    return tuple(results)


def groupby(items: Any, key: Callable[[Any], Any] | None = None) -> Any:
    """Return `itertools.groupby(items, key)`, or a proxy for it if `items` is a traced list of unbounded length."""
    if not isinstance(items, Stream):
        return itertools.groupby(realize(items), key)
    keys = items if key is None else for_each(items, lambda item, found: ([key(item)],), ([],), grows=(0,))[0]
    if not isinstance(keys, Rows) or not keys.as_numbers or keys.values.dim() != 1:
        raise Untraceable("items from a tensor can be grouped only by a number")
    values = data_of(keys.values)
    places = torch.arange(values.shape[0], device=keys.device)
    is_first = (places == 0) | (values != values.index_select(0, (places - 1).clamp(min=0)))
    starts = true_places(is_first & (places < keys.length)) if under_jax() else is_first.nonzero()[:, 0]
    return Records([Rows(keys.values.index_select(0, starts), True), StreamGroups(items, starts)])


def extended(items: Any, more: Any) -> Any:
    """Call `items.extend(more)` and return `items`, or a new proxy if traced tensor values decide a length."""
    streams = [side for side in (items, more) if isinstance(side, Stream)]
    if streams:
        return concatenate_streams(items, more, streams[0].device)
    if isinstance(more, RaggedList):
        return RaggedList(entries_of(items, more.device) + more.slots())
    items.extend(more)
    return items


def _form_of(item: Any, leaves: list[tuple[Form, torch.Tensor]], device: Any) -> Form:
    if type(item) in (tuple, list):
        return ("list" if isinstance(item, list) else "tuple", tuple([_form_of(i, leaves, device) for i in item]))
    if item is None or isinstance(item, str):
        return ("constant", item)
    if isinstance(item, (Number, *PYTHON_NUMBERS)):
        leaves.append((("numbers",), scalar_tensor(item, device)))
        return ("numbers",)
    if under_jax() and isinstance(item, Padded) and len(ragged_axes(item)) == 1:
        leaves.append((("pieces", ragged_axes(item)[0]), item))
        return leaves[-1][0]
    if under_jax() and isinstance(item, (Formula, Padded)):
        tensors: list[torch.Tensor] = []
        layout = Constant(take_apart(term_of(item), tensors))
        leaves += [(("rows",), tensor) for tensor in tensors]
        return ("term", layout, len(tensors))
    tensor = realize(item) if is_tensor_like(item) else None
    axes = [] if tensor is None else [axis for axis in range(tensor.dim()) if is_unbacked_dim(tensor, axis)]
    if tensor is None or len(axes) > 1:
        return ("lost",)
    leaves.append((("pieces", axes[0]) if axes else ("rows",), tensor))
    return leaves[-1][0]


def _stream_of(form: Form, leaves: list[Stream], length: torch.Tensor) -> Stream:
    if form[0] in ("tuple", "list"):
        return Records([_stream_of(inner, leaves, length) for inner in form[1]], form[0] == "list")
    if form[0] == "term":
        return Formulas(form[1], [leaves.pop(0) for _ in range(form[2])])
    if form[0] in ("constant", "lost"):
        return Repeated(form[-1], length, form[0] == "lost")
    return leaves.pop(0)


def _own_copy(value: Any) -> Any:
    """Copy the tensors in `value`: `torch.while_loop` rejects inputs that share memory or that its body changes."""
    tensors: list[torch.Tensor] = []
    layout = take_apart(value, tensors, tensors)
    return put_together(layout, [private_copy(tensor) for tensor in tensors], tensors)


class _GraphLoop:
    """Runs a loop over a stream in the graph, and stores each leaf of the items that it appends in a buffer."""

    def __init__(
        self, items: Stream, body: Arm, given: Any, grows: Sequence[int], mutates: Sequence[int], draws: bool
    ) -> None:
        self.items, self.body, self.given = _own_copy(items), body, given
        self.grows, self.mutates, self.draws = tuple(grows), tuple(mutates), draws
        self.zero = torch.zeros_like(items.length)
        start = _own_copy([None if place in grows else value for place, value in enumerate(given)])
        never = items.length < 0
        stepped, self.plans = run_if(never, lambda: self._planned(start), ())
        self.start = in_graph_form(select(never, stepped, start), never.device)

    def _run(self, item: Any, carried: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Run one iteration. Return the variables, and for each list the flag, form and leaves of each new item."""
        values: list[Any] = [
            [] if place in self.grows else value for place, value in enumerate(_own_copy(list(carried)))
        ]
        values = list(on_copies(self.body, (), self.draws)(item, *values)[0])
        added = []
        for place in self.grows:
            new = []
            for entry in entries_of(values[place], self.zero.device):
                leaves: list[tuple[Form, torch.Tensor]] = []
                new.append((entry.present, _form_of(entry.value, leaves, self.zero.device), leaves))
            added.append((isinstance(values[place], RaggedList), new))
            values[place] = None
        return values, added

    def _planned(self, start: Sequence[Any]) -> Any:
        """Trace one iteration. Return the variables after it, and a plan for each list.

        A plan holds the form of the items, whether each iteration adds exactly one, a sample of each leaf, and the
        most items that an iteration adds.
        """
        item = self.items.at(self.zero)
        values, added = self._run(item, start)
        plans = []
        for is_filtered, new in added:
            kinds = [(form, [leaf.dtype for _, leaf in leaves]) for _, form, leaves in new]
            if any([kind != kinds[0] for kind in kinds]):
                raise Untraceable("a loop whose length depends on data appends items of different forms to one list")
            is_regular = len(new) == 1 and not is_filtered
            _, item_form, leaves = new[0] if new else (None, None, [])
            samples = [self._sample(form, leaf, item if is_regular else None) for form, leaf in leaves]
            plans.append((item_form, is_regular, samples, len(new)))
        return values, plans

    def _sample(self, form: Form, leaf: torch.Tensor, item: Any) -> Any:
        """Return the form, a tensor like the leaf, and which of the loop's own pieces is as long as the leaf."""
        if form[0] != "pieces":
            return form, leaf.new_zeros(leaf.shape), None
        sample = leaf.new_zeros([1 if axis == form[1] else size for axis, size in enumerate(leaf.shape)])
        return form, sample, self._source_as_long_as(leaf.shape[form[1]], item)

    def _source_as_long_as(self, length: Any, item: Any) -> int | None:
        """Return the position of the `Pieces` among the sources whose part of `item` is known to have this length."""
        if item is None:
            return None
        parts = item if isinstance(self.items, Records) else (item,)
        for place, (source, part) in enumerate(zip(self._sources(), parts, strict=False)):
            if isinstance(source, Pieces) and self._is_same_length(part.shape[source.axis], length):
                return place
        return None

    def _is_same_length(self, first: Any, second: Any) -> bool:
        return statically_known_true(first == second)

    def _samples(self) -> list[Any]:
        return [samples for _, _, samples, _ in self.plans]

    def _sources(self) -> Sequence[Any]:
        return self.items.columns if isinstance(self.items, Records) else (self.items,)

    def _loop(self, buffers: Any) -> Any:
        """Run the loop. For each list, `buffers` has a pair of tensors for each leaf, or `None` to measure only."""

        def step(index: torch.Tensor, carried: Any, lists: Any) -> Any:
            values, added = self._run(self.items.at(index), carried)
            values = [carried_like(new, old) for new, old in zip(values, carried, strict=True)]
            lists = [_append_items(own, new) for own, (_, new) in zip(lists, added, strict=True)]
            return index + 1 < self.items.length, (index + 1, values, lists)

        pairs = zip(self._samples(), buffers, strict=True)
        lists = [(self.zero, [self.zero for _ in samples], own) for samples, own in pairs]
        return run_while(self.items.length > 0, step, (self.zero, list(self.start), lists))[1:]

    def _totals(self) -> list[Any]:
        """Return for each list how many items it gets, and for each leaf of pieces how long they are together."""
        are_regular = all([is_regular for _, is_regular, _, _ in self.plans])
        leaves = [sample for samples in self._samples() for sample in samples]
        if are_regular and all([form[0] != "pieces" or place is not None for form, _, place in leaves]):
            wholes = [s.data.shape[s.axis] if isinstance(s, Pieces) else None for s in self._sources()]
            return [
                (real_size(self.items.length), [None if place is None else wholes[place] for _, _, place in samples])
                for samples in self._samples()
            ]
        if self.draws:
            raise Untraceable("a loop that draws random numbers would run twice, to measure what it appends")
        measured = self._loop([None for _ in self.plans])[1]
        return [(real_size(count), [real_size(size) for size in used]) for count, used, _ in measured]

    def _filled(self, count: Any, length: Any, sample: Any, size: Any, used: Any, buffers: Any) -> Stream:
        form = sample[0]
        if form[0] != "pieces":
            return Rows(buffers[0].narrow(0, 0, count), form[0] == "numbers")
        require(used == size, "the lists that a loop runs over differ in length")
        return Pieces(buffers[0].narrow(form[1], 0, size), buffers[1].narrow(0, 0, count), form[1])

    def results(self) -> tuple[Any, ...]:
        totals = self._totals()
        buffers = [
            [_empty_buffers(form, sample, count, size) for (form, sample, _), size in zip(samples, sizes, strict=True)]
            for samples, (count, sizes) in zip(self._samples(), totals, strict=True)
        ]
        values, lists = self._loop(buffers)
        values = list(values)
        for place, (item_form, _, samples, _), (count, sizes), (length, used, filled) in zip(
            self.grows, self.plans, totals, lists, strict=True
        ):
            leaves = [self._filled(count, length, *own) for own in zip(samples, sizes, used, filled, strict=True)]
            new: Any = [] if item_form is None else _stream_of(item_form, leaves, length)
            values[place] = extended(self.given[place], new)
        written_back((None, [values[place] for place in self.mutates]), self.given, self.mutates)
        for place in self.mutates:
            if not isinstance(self.given[place], (Number, *PYTHON_NUMBERS)):
                values[place] = self.given[place]
        return tuple(values)


class _PaddedLoop(_GraphLoop):
    """The loop under jax, which measures nothing: each buffer has the capacity for the most that it can append."""

    def __init__(self, items: Stream, *rest: Any) -> None:
        columns = items.columns if isinstance(items, Records) else (items,)
        self.takes_all = all([column.length is columns[0].length for column in columns])
        self.forms: list[Any] = []
        super().__init__(items, *rest)
        # The layout of a term can change when a variable that started as a Python number is a tensor.
        self.forms = []
        self.plans = run_if(items.length < 0, lambda: self._planned(self.start)[1], ())

    def _run(self, item: Any, carried: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        values, added = super()._run(item, carried)
        self.forms.append([[form for _, form, _ in new] for _, new in added])
        if self.forms[-1] != self.forms[0]:
            raise Untraceable("a loop whose length depends on data appends items of different forms to one list")
        return values, added

    def _sample(self, form: Form, leaf: Any, item: Any) -> Any:
        sample = torch.zeros_like(data_of(leaf))
        return form, sample, self._source_as_long_as(leaf.shape[form[1]], item) if form[0] == "pieces" else None

    def _is_same_length(self, first: Any, second: Any) -> bool:
        return same_count(first, second)

    def _totals(self) -> list[Any]:
        counts = [self.items.capacity() * most for _, _, _, most in self.plans]
        return [
            (count, [_capacity_for_pieces(count, *sample) for sample in samples])
            for count, samples in zip(counts, self._samples(), strict=True)
        ]

    def _filled(self, count: Any, length: Any, sample: Any, size: Any, used: Any, buffers: Any) -> Stream:
        form, _, place = sample
        rows = _narrow_padded(buffers[-1], 0, count, length)
        if form[0] != "pieces":
            return Rows(rows, form[0] == "numbers")
        is_full = place is not None and self.takes_all and isinstance(self._sources()[place].data, torch.Tensor)
        return Pieces(_narrow_padded(buffers[0], form[1], size, None if is_full else used), rows, form[1])


def _capacity_for_pieces(count: int, form: Form, sample: torch.Tensor, place: Any) -> Any:
    """Return the capacity for pieces. Those as long as the loop's own need that of the whole, which each has."""
    return None if form[0] != "pieces" else sample.shape[form[1]] * (count if place is None else 1)


def _narrow_padded(buffer: torch.Tensor, axis: int, capacity: int, used: Any) -> Any:
    counts = [Number(used, capacity) if other == axis and used is not None else None for other in range(buffer.dim())]
    return padded(buffer.narrow(axis, 0, capacity).clone(), counts)


# Every buffer has a spare place at its end, where an item that a filter left out can be put.
def _empty_buffers(form: Form, sample: torch.Tensor, count: Any, size: Any) -> list[torch.Tensor]:
    if form[0] != "pieces":
        return [sample.new_zeros((count + 1, *sample.shape))]
    data = sample.new_zeros([size + 1 if axis == form[1] else own for axis, own in enumerate(sample.shape)])
    return [data, sample.new_zeros(count + 1, dtype=torch.int64)]


def _append_items(state: Any, new: Sequence[Any]) -> Any:
    """Return `(count, used, buffers)` of one list, after an iteration has appended `new`."""
    count, used, buffers = state
    for present, _, leaves in new:
        sizes = [
            scalar_tensor(leaf.shape[form[1]] if form[0] == "pieces" else 0, count.device) for form, leaf in leaves
        ]
        if buffers is not None:
            buffers = [
                _store_leaf(form, leaf, own, count, start, size)
                for (form, leaf), own, start, size in zip(leaves, buffers, used, sizes, strict=True)
            ]
        count, used = count + present, [start + size * present for start, size in zip(used, sizes, strict=True)]
    return count, used, buffers


def _store_leaf(form: Form, leaf: torch.Tensor, buffers: Any, count: Any, start: Any, size: Any) -> list[torch.Tensor]:
    if form[0] != "pieces":
        return [buffers[0].index_copy(0, count.reshape(1), leaf.unsqueeze(0))]
    data, axis, leaf = buffers[0], form[1], data_of(leaf)
    places = (torch.arange(leaf.shape[axis], device=data.device) + start).clamp(max=data.shape[axis] - 1)
    return [data.index_copy(axis, places, leaf), buffers[1].index_copy(0, count.reshape(1), size.reshape(1))]
