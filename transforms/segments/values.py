"""What a variable of the loop holds, in all iterations at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from rewriter.analysis.values import ARRAYS, UNKNOWN, Value
from rewriter.transforms.segments.graph import Graph, Level, Term, Unsupported, slots

NEVER = object()
"""The result of an operation that raises."""
PROMOTED = "promoted"
"""The category of an int64 tensor after arithmetic with numbers of unknown type."""


@dataclasses.dataclass(frozen=True)
class Invariant:
    """A value that no iteration changes."""

    term: Term
    known: Value = UNKNOWN


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """A tensor or a Python number. It is never built: `at` gives the term for its element at some indices."""

    shape: tuple[Term, ...]
    at: Callable[[Sequence[Term]], Term]
    category: str | None
    """That of its terms, or `PROMOTED`."""
    device: Term | None = None
    """`None` for a Python number."""
    memory: object = None
    """A token that its views share. `None` if it may not be changed in place."""

    def but(self, **changes: Any) -> Array:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """`table[indices]`, for a tensor from outside the loop. How it is used shows its rank."""

    table: Term
    indices: tuple[Term, ...] = ()
    is_list: bool = False
    name: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Items:
    """A Python sequence."""

    length: Term
    at: Callable[[Term], Any]
    level: Level | None = None
    """The loop that made the items, one in each iteration."""


@dataclasses.dataclass(eq=False)
class Cursor:
    """An iterator."""

    items: Items
    is_advanced: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """One of two values that no `torch.where` can merge."""

    test: Term
    first: Any
    second: Any


def number(term: Term) -> Array:
    return Array((), lambda _: term, term.category)


def integral(graph: Graph, array: Array) -> Array:
    """Return an int64 array, on the assumption that the numbers which went into it are integers."""
    if array.category not in ("int", PROMOTED):
        raise Unsupported
    return array.but(at=lambda indices: graph.integer(array.at(indices)), category="int")


def distribute(graph: Graph, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on each combination that the choices among `args` allow, and merge the results."""
    if any(arg is NEVER for arg in args):
        return NEVER
    choice = next((arg for arg in args if isinstance(arg, Choice)), None)
    if choice is None:
        return function(*args)
    results = []
    for truth, arm in ((True, choice.first), (False, choice.second)):
        if (choice.test, not truth) not in graph.path:
            with graph.where(choice.test, truth):
                results.append(distribute(graph, function, *(arm if arg is choice else arg for arg in args)))
    return choose(graph, choice.test, *results) if len(results) == 2 else results[0]


def choose(graph: Graph, test: Term, first: Any, second: Any) -> Any:
    """Return the value that is `first` where `test` holds, and else `second`."""
    if first is second or (second is NEVER and test.level is not None):
        return first
    if first is NEVER and test.level is not None:
        return second
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(choose(graph, test, *pair) for pair in zip(first, second, strict=True))
    if any(isinstance(arm, Items) for arm in (first, second)) and all(map(_is_list, (first, second))):
        own, other = as_items(graph, first), as_items(graph, second)
        both = Choice(test, own, other)
        length = graph.either(test, own.length, other.length)
        return Items(length, lambda index: distribute(graph, lambda items: items.at(index), both))
    arms = [number(arm.term) if _is_integer(arm) else arm for arm in (first, second)]
    known = [arm for arm in arms if isinstance(arm, Array) and arm.category == "int" and not arm.shape]
    a, b = (number(graph.constant(1)) if arm is NEVER and known else arm for arm in arms)
    if not (isinstance(a, Array) and isinstance(b, Array) and a.category == b.category in ("int", "bool")):
        return Choice(test, first, second)
    literals = [{own.literal, other.literal} for own, other in zip(a.shape, b.shape, strict=False)]
    if len(a.shape) != len(b.shape) or (test.level is None and any(len(pair - {None}) > 1 for pair in literals)):
        return Choice(test, first, second)

    def at(indices: Sequence[Term]) -> Term:
        with graph.where(test, True):
            if_true = a.at(indices)
        with graph.where(test, False):
            return graph.either(test, if_true, b.at(indices))

    shape = tuple(graph.either(test, *sizes) for sizes in zip(a.shape, b.shape, strict=True))
    return Array(shape, at, a.category, a.device or b.device)


def _is_list(value: Any) -> bool:
    return (isinstance(value, Items) and value.level is None) or (isinstance(value, Row) and value.is_list)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Invariant) and value.term.category == "int"


def size_of(graph: Graph, row: Row, dim: int = 0) -> Term:
    return graph.term(f"{{0}}.shape[{len(row.indices) + dim}]", row.table, level=None, category="int", can_fail=True)


def size_value(size: Term) -> Invariant | Array:
    return Invariant(size) if size.level is None else number(size)


def element_of(graph: Graph, row: Row) -> Term:
    """Return the term for a row that is one element."""
    graph.assume(f"{{0}}.dim() == {len(row.indices)}", row.table)
    first, *rest = row.indices
    if first.level is not None and first.level.parent is None and first is first.level.index:
        if first.level.count is size_of(graph, Row(row.table)) and all(index.level is None for index in rest):
            form = f"{{0}}[:, {slots(1, len(rest))}]" if rest else "{0}[:]"
            return graph.term(form, row.table, *rest, level=first.level, can_fail=True)
    indices = [index if index.level is None else graph.if_active(index, 0) for index in row.indices]
    return graph.pointwise(f"{{0}}[{slots(1, len(indices))}]", row.table, *indices, can_fail=True)


def _device_of(graph: Graph, row: Row) -> Term:
    return graph.term("{0}.device", row.table, level=None, can_fail=True)


def as_scalar(graph: Graph, value: Any) -> Array:
    """Return `value` as an array, taking a row for one element."""
    match value:
        case Array():
            return value
        case Row(is_list=True):
            return number(graph.integer(element_of(graph, value)).named(value.name))
        case Row():
            element = element_of(graph, value).named(value.name)
            return Array((), lambda _: element, None, _device_of(graph, value))
        case Invariant() if not value.known.holds(ARRAYS):
            return number(value.term)
    raise Unsupported


def as_vector(graph: Graph, value: Any) -> Array:
    """Return `value` as an array of one dimension."""
    if isinstance(value, Row) and not value.is_list:
        return Array(
            (size_of(graph, value),),
            lambda indices: element_of(graph, Row(value.table, (*value.indices, *indices))),
            None,
            _device_of(graph, value),
        )
    if isinstance(value, Array) and len(value.shape) == 1:
        return value
    raise Unsupported


def as_integer(graph: Graph, value: Any) -> Term:
    if isinstance(value, Choice):
        value = distribute(graph, lambda arm: number(as_integer(graph, arm)), value)
    scalar = as_scalar(graph, value)
    if scalar.shape:
        raise Unsupported
    return graph.integer(scalar.at(()))


def as_literal(value: Any) -> int:
    if not isinstance(value, Invariant) or value.term.literal is None:
        raise Unsupported
    return value.term.literal


def as_table(value: Any) -> Any:
    """Return a tensor from outside the loop as a row with no indices. Other values stay as they are."""
    if not isinstance(value, Invariant):
        return value
    if not value.known.may_be(ARRAYS) and not value.known.fed:
        raise Unsupported
    if value.known.parts() or not value.known.may_be(ARRAYS):
        value.term.graph.assume("isinstance({0}, torch.Tensor)", value.term)
    return Row(value.term)


def as_items(graph: Graph, value: Any) -> Items:
    match as_table(value):
        case Items() as items:
            return items
        case Row() as row:
            return Items(size_of(graph, row), lambda index: Row(row.table, (*row.indices, index), row.is_list))
        case Array() as array if array.shape:
            rest = array.but(shape=array.shape[1:], memory=None)
            return Items(array.shape[0], lambda index: rest.but(at=lambda indices: array.at([index, *indices])))
    raise Unsupported
