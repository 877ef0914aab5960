"""Branches on sizes. They are Python's own `if`, except where torch.export has made the size dynamic.

There both sides run and the test picks. `torch.cond` would hide the sizes of its results from all later code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rewriter.runtime.core.attributes import attribute_table
from rewriter.runtime.core.internals import is_nonstrict_export, is_operator_with_results, pytrees
from rewriter.runtime.core.lengths import AnyLength, is_dynamic, one_if_positive, resized_to, size_if, true_shape
from rewriter.runtime.core.untraceable import UNBOUND, Untraceable

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class _ComparableSize:
    """Compares as a number does, and answers with the size 1 or 0."""

    def __init__(self, size: Any) -> None:
        self.size = size

    def _gap(self, other: Any) -> Any:
        is_whole = all(isinstance(side, (int, torch.SymInt)) for side in (self.size, other))
        return self.size - other if is_whole else None

    def __gt__(self, other: Any) -> Any:
        return self.size > other if (gap := self._gap(other)) is None else one_if_positive(gap)

    def __lt__(self, other: Any) -> Any:
        return self.size < other if (gap := self._gap(other)) is None else one_if_positive(-gap)

    def __ne__(self, other: Any) -> Any:
        return self.size != other if (gap := self._gap(other)) is None else _size_flag(gap)

    def __ge__(self, other: Any) -> Any:
        return size_not(self < other)

    def __le__(self, other: Any) -> Any:
        return size_not(self > other)

    def __eq__(self, other: Any) -> Any:
        return size_not(self != other)


def comparable_size(size: Any) -> Any:
    """Return `size`. Under export, wrap it so that comparing it gives the size 1 or 0 and adds no guard."""
    return _ComparableSize(size) if is_nonstrict_export() and isinstance(size, (int, torch.SymInt)) else size


def _size_flag(test: Any) -> Any:
    """Return the truth of `test` as 1 or 0."""
    if not is_dynamic(test):
        return 1 if test else 0
    if isinstance(test, torch.SymBool):
        return torch.sym_ite(test, 1, 0)
    return one_if_positive(test) + one_if_positive(-test)


def size_not(test: Any) -> Any:
    """Return `not test`, or 1 or 0 with no guard if export has made `test` dynamic."""
    return 1 - _size_flag(test) if is_dynamic(test) else not test


def size_and(first: Any, second: Callable[[], Any]) -> Any:
    """Return `first and second()`, or its truth as 1 or 0 with no guard if export has made `first` dynamic."""
    return torch.sym_min(_size_flag(first), _size_flag(second())) if is_dynamic(first) else first and second()


def size_or(first: Any, second: Callable[[], Any]) -> Any:
    """Return `first or second()`, or its truth as 1 or 0 with no guard if export has made `first` dynamic."""
    return torch.sym_max(_size_flag(first), _size_flag(second())) if is_dynamic(first) else first or second()


def same_sizes(first: Any, second: Any) -> Any:
    """Return `first == second`. Under export, compare two tuples of sizes with no guard."""
    if not (
        is_nonstrict_export() and isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second)
    ):
        return first == second
    return size_not(sum(_size_flag(comparable_size(a) != b) for a, b in zip(first, second, strict=True)))


def by_size(
    test: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    operands: Sequence[Any] = (),
    *,
    sets: Sequence[Any] = (None,),
    views: bool = False,
) -> Any:
    """Run one of two arms. If export has made `test` dynamic, run both and select between their results.

    `sets` holds a module, and the names of the cached tables that an arm sets on it. An exported program keeps no
    table from call to call: it builds one in each. `views` says that an arm changes a slice in place.
    """
    if is_dynamic(test):
        taken, (module, *names) = _size_flag(test), sets
        before = {name: getattr(module, name, None) for name in names}
        try:
            outcomes = []
            for arm, runs in ((if_true, taken), (if_false, 1 - taken)):
                with AnyLength(runs, views):
                    outcomes.append((arm(*operands), {name: getattr(module, name, None) for name in names}))
                set_tables(module, before)
            result, tables = _merge_by_size(taken, *outcomes)
            set_tables(module, tables)
            return result
        except (RuntimeError, ValueError, AssertionError, IndexError, ArithmeticError):
            # One side cannot run at the example's size. The `if` below makes export guard on the test.
            set_tables(module, before)
            _erase_failed_operation()
    return if_true(*operands) if test else if_false(*operands)


def size_steps(test: Callable[[], Any]) -> Iterator[None]:
    """Yield once for each iteration of `while test():`. For a dynamic test, yield once and assert that it ends."""
    while is_dynamic(going := test()) or going:
        yield
        if is_dynamic(going):
            torch._check(_size_flag(test()) == 0)
            return


def _erase_failed_operation() -> None:
    """Remove the node of an operation that raised: export records an operation before it runs it."""
    if (mode := get_proxy_mode()) is not None:
        for node in list(mode.tracer.graph.nodes):
            if is_operator_with_results(node.target) and not node.users and "val" not in node.meta:
                mode.tracer.graph.erase_node(node)


def set_tables(module: Any, tables: dict[str, Any]) -> None:
    """Set attributes for the call that is being exported."""
    for name, table in tables.items():
        # Export would take `setattr` on a buffer for a change that the program has to keep.
        attribute_table(module, name)[name] = table


def _merge_by_size(taken: Any, first: Any, second: Any) -> Any:
    (firsts, layout), (seconds, other_layout) = pytrees().tree_flatten(first), pytrees().tree_flatten(second)
    if layout != other_layout:
        raise Untraceable("sizes choose between results of different structure")
    return pytrees().tree_unflatten([_leaf_by_size(taken, a, b) for a, b in zip(firsts, seconds, strict=True)], layout)


def _leaf_by_size(taken: Any, a: Any, b: Any) -> Any:
    if a is b or a is UNBOUND or b is UNBOUND:
        return b if a is UNBOUND else a
    if type(a) in (int, torch.SymInt) and type(b) in (int, torch.SymInt):
        return size_if(taken, a, b)
    if type(a) in _NUMBERS and type(b) in _NUMBERS and not (type(a) is type(b) is float and a == b):
        if any(type(side) is float and not math.isfinite(side) for side in (a, b)):  # Zero times that is NaN.
            raise Untraceable("sizes choose between numbers of which one is not finite")
        return torch.sym_float(taken) * a + torch.sym_float(1 - taken) * b
    if type(a) is bool and type(b) is bool:
        return a if a == b else taken == (1 if a else 0)
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and (a.dtype, a.dim()) == (b.dtype, b.dim()):
        shape = [size_if(taken, m, n) for m, n in zip(true_shape(a), true_shape(b), strict=True)]
        flag = torch.scalar_tensor(taken, dtype=torch.int64, device=a.device)
        a, b = _resized_or_zeros(a, shape), _resized_or_zeros(b, shape)
        if a.dtype == torch.bool:  # onnxruntime has no `where` for these.
            return (a & (flag == 1)) | (b & (flag == 0))
        return torch.where(flag == 1, a, b)
    if type(a) is type(b) and isinstance(a, (float, str, torch.dtype, torch.device)) and a == b:
        return a
    raise Untraceable(f"sizes choose between a {type(a).__name__} and a {type(b).__name__} that differ")


def _resized_or_zeros(tensor: torch.Tensor, shape: list[Any]) -> torch.Tensor:
    """Resize `tensor` to `shape`. A table that starts empty has no row to repeat, and becomes zeros."""
    is_empty = any(not is_dynamic(size) and size == 0 for size in tensor.shape)
    return tensor.new_zeros(shape) if is_empty else resized_to(tensor, shape)
