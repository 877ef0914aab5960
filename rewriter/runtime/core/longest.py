"""Tables whose values follow from the longest length so far, in an export with a dynamic length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter.runtime.core.lengths import is_dynamic, real_size, rows_of
from rewriter.runtime.core.size_branches import set_tables
from rewriter.runtime.core.untraceable import Untraceable


def build_for_longest(
    length: Any,
    capacity: Callable[[], Any],
    build: Callable[[Any], None],
    *,
    sets: Sequence[Any],
    limits: Sequence[int] = (),
    state: torch.Tensor | None = None,
) -> None:
    """Under export, set tables as `if length > capacity(): build(length)` would have over all calls so far.

    `sets` holds a module, and the names of the attributes that `build` sets on it. `limits` are the lengths after
    which a test inside `build` changes its answer. `state` keeps the longest length from call to call.
    """
    module, *names = sets
    before = {name: getattr(module, name, None) for name in names}
    if not is_dynamic(capacity()):  # It is, where a module runs twice and its capacity is the size of a table.
        vars(module)["_first_capacity"] = capacity() or 0  # `None` says that no table counts yet.
    first = vars(module)["_first_capacity"]
    longest = torch.scalar_tensor(length, dtype=torch.long, device=None if state is None else state.device)
    if state is not None and not torch.onnx.is_in_onnx_export():
        longest = torch.maximum(longest, state)
        state.copy_(longest)
    # The spare rows are a symbol of their own, so that export knows that the tables have `length` rows or more.
    rows = length + real_size(longest.clamp(min=first) - length)
    starts = sorted({first, *(limit for limit in limits if limit > first)})
    tables = {name: table for name, table in before.items() if isinstance(table, torch.Tensor)}
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        size = start + 1 + real_size(longest.clamp(start + 1, end) - start - 1)
        if end is not None:
            torch._check(size <= end)
        build(size)
        if not statically_known_true(capacity() == size):
            raise Untraceable("a table is rebuilt for another length than that of the input")
        for name, table in ((name, getattr(module, name, None)) for name in names):
            if isinstance(table, torch.Tensor) and table is not before[name]:
                tables[name] = _choose_table(longest > start, table, tables.get(name), rows)
        set_tables(module, before)
    set_tables(module, tables)


def _choose_table(is_new: torch.Tensor, new: torch.Tensor, old: torch.Tensor | None, rows: Any) -> torch.Tensor:
    """Pick one of two tables. Both get `rows` places along each axis that follows the length."""
    old = None if old is None or any(not is_dynamic(size) and size == 0 for size in old.shape) else old
    for axis in (axis for axis, size in enumerate(new.shape) if is_dynamic(size)):
        new, old = rows_of(new, axis, rows), None if old is None else rows_of(old, axis, rows)
    return new if old is None else torch.where(is_new.to(new.device), new, old.to(new.device))
