"""What the analysis knows about one value."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

MAX_CONSTANTS, MAX_REFERENCES, MAX_DEPTH = 8, 64, 3
Place = tuple[str, int]
Flags = TypeVar("Flags", bound=enum.Flag)


def _with_fast_operators(flags: type[Flags]) -> type[Flags]:
    """Cache `|` and `&`. `enum.Flag` takes a microsecond for each, and the analysis spends much of its time there."""
    made = functools.cache(flags)
    operators = {
        "__or__": lambda a, b: made(a._value_ | b._value_),
        "__and__": lambda a, b: made(a._value_ & b._value_),
        "__hash__": object.__hash__,
    }
    for name, operator in operators.items():
        setattr(flags, name, operator)
    return flags


@_with_fast_operators
class Kind(enum.Flag):
    """What a value may be. Several flags mean that it depends on the path or the caller."""

    NONE = enum.auto()
    STATIC = enum.auto()
    """A Python value that no tensor decides."""
    SHAPE = enum.auto()
    """A Python number that comes from the sizes of tensors."""
    TENSOR = enum.auto()
    HOST = enum.auto()
    """A Python number, list or NumPy array that tensor values decide."""
    RAGGED = enum.auto()
    """A tensor whose shape tensor values decide."""
    CONTAINER = enum.auto()
    INPUT = enum.auto()
    """Comes from a model input of which nothing is known. It is probably a tensor."""
    UNKNOWN = enum.auto()
    UNBOUND = enum.auto()


@_with_fast_operators
class Mark(enum.Flag):
    """What else may be true of a value that tensors decide."""

    MASK = enum.auto()
    """Its dtype is bool, so that as an index it selects."""
    NUMPY = enum.auto()
    LIST = enum.auto()
    UNEVEN = enum.auto()
    """A list or an array whose length tensor values decide."""
    SIZE = enum.auto()
    """The size of such a value, which has a static bound."""
    FOUND = enum.auto()
    """What `nonzero` or `unique` found."""
    MEMBER = enum.auto()
    """The item of a loop over a tensor whose length depends on data."""
    TEXT = enum.auto()
    """A string with a tensor's value in it."""
    UNIFORM = enum.auto()
    """Drawn from 0 to 1, so never below 0."""
    ITERATOR = enum.auto()
    """What `iter` gave for a tensor or a list."""
    LONG = enum.auto()
    """An uneven list whose length has no static bound, so that a loop over it cannot be unrolled."""


NO_MARK = Mark(0)
NO_KIND = Kind(0)
ARRAYS = Kind.TENSOR | Kind.RAGGED
DATA = ARRAYS | Kind.HOST
NUMBERS = Kind.STATIC | Kind.SHAPE
UNSURE = Kind.INPUT | Kind.UNKNOWN


class Value(NamedTuple):
    kind: Kind = NO_KIND
    references: frozenset[Any] = frozenset()
    """The functions, classes, modules and objects that it may be."""
    constants: frozenset[Any] | None = None
    """Every value that it can have, where those are known."""
    items: tuple[Value, ...] | None = None
    """For a tuple of known length."""
    element: Value | None = None
    """For any other container."""
    fed: bool = False
    """Whether the values of the model's inputs flow into it."""
    storage: frozenset[Any] = frozenset()
    """Tokens for the memory that it may share: a parameter's name, an attribute's path, or the node that made it."""
    true_under: frozenset[str] = frozenset()
    """The tracers under which it is true, for a test such as `is_compiling()`. `"eager"` stands for no tracer."""
    false_under: frozenset[str] = frozenset()
    optional: frozenset[Place] = frozenset()
    """The branches on tensor values that decide whether it is `None`."""
    marks: Mark = NO_MARK
    head: tuple[Value, ...] = ()
    """The first items of a tuple of unknown length. `element` covers these too."""
    named: tuple[tuple[str, Value], ...] = ()
    """For `**kwargs`, the entries that hold a number or a shape which tensor values decide. Sorted by name."""

    def may_be(self, kind: Kind) -> bool:
        return self.kind._value_ & kind._value_ != 0

    def only(self, kind: Kind) -> bool:
        return self.kind is not NO_KIND and not self.kind._value_ & ~kind._value_

    def but(self, **changes: Any) -> Value:
        return self._replace(**changes)

    def parts(self) -> tuple[Value, ...]:
        if self.items is not None:
            return self.items
        return () if self.element is None else (self.element,)

    def holds(self, kind: Kind) -> bool:
        """Return whether it, or anything inside it, may be of `kind`."""
        return self.may_be(kind) or any(part.holds(kind) for part in self.parts())

    def is_fed(self) -> bool:
        return self.fed or any(part.is_fed() for part in self.parts())

    def is_number(self) -> bool:
        """Return whether it is a setting or a size, and neither a string nor a function, class or other object."""
        return self.only(NUMBERS) and not self.references and not self.names()

    def known_truth(self) -> bool | None:
        truths = {bool(option) for option in self.constants or ()}
        return truths.pop() if len(truths) == 1 else None

    def names(self) -> list[str]:
        """Return the strings that it can be."""
        return sorted(option for option in self.constants or () if isinstance(option, str))


NOTHING = Value()
"""The value of code that has not been seen to finish."""
STATIC, SHAPE, TENSOR, HOST = Value(Kind.STATIC), Value(Kind.SHAPE), Value(Kind.TENSOR), Value(Kind.HOST, fed=True)
UNKNOWN, UNBOUND = Value(Kind.UNKNOWN), Value(Kind.UNBOUND)
NONE = Value(Kind.NONE, constants=frozenset([None]))


def constant(*options: Any) -> Value:
    kind = (Kind.NONE if None in options else NO_KIND) | (Kind.STATIC if set(options) - {None} else NO_KIND)
    return Value(kind, constants=frozenset(options) if len(set(options)) <= MAX_CONSTANTS else None)


def reference(target: Any) -> Value:
    return Value(Kind.STATIC, frozenset([target]))


def tuple_of(items: Iterable[Value]) -> Value:
    return Value(Kind.CONTAINER, items=tuple(_shallow(item, MAX_DEPTH - 1) for item in items))


def container_of(element: Value) -> Value:
    return Value(Kind.CONTAINER, element=_shallow(element, MAX_DEPTH - 1))


def _shallow(value: Value, depth: int) -> Value:
    """Return `value` without the parts that are nested more than `depth` levels deep."""
    if not value.parts():
        return value
    if depth == 0:
        host = Kind.HOST if value.holds(Kind.HOST) and not value.holds(ARRAYS) else NO_KIND
        return value.but(kind=value.kind | Kind.UNKNOWN | host, items=None, element=None, head=(), fed=value.is_fed())
    return map_parts(value, lambda part: _shallow(part, depth - 1))


def map_parts(value: Value, change: Any) -> Value:
    if value.items is not None:
        return value.but(items=tuple(change(item) for item in value.items))
    if value.element is None:
        return value
    return value.but(element=change(value.element), head=tuple(map(change, value.head)))


def storage_of(value: Value) -> frozenset[Any]:
    """Return the tokens for the memory that a value, or anything inside it, may share."""
    return value.storage.union(*(storage_of(part) for part in value.parts()))


def without_storage(value: Value) -> Value:
    return map_parts(value.but(storage=frozenset()) if value.storage else value, without_storage)


def join(a: Value, b: Value) -> Value:
    """Return a value that is either `a` or `b`."""
    if a is b or b.kind is NO_KIND or a == b:
        return a
    if a.kind is NO_KIND:
        return b
    items, element, head = a.items, a.element, a.head
    if a.items is not None and b.items is not None and len(a.items) == len(b.items):
        items = tuple(map(join, a.items, b.items))
    elif not a.may_be(Kind.CONTAINER):
        items, element, head = b.items, b.element, b.head
    elif b.may_be(Kind.CONTAINER):
        items, element = None, join_all([*a.parts(), *b.parts()])
        head = tuple(map(join, a.items or a.head, b.items or b.head))
    options = [side.constants for side in (a, b) if side.kind is not Kind.UNBOUND]
    constants = None if None in options else frozenset().union(*options)  # type: ignore[arg-type]
    references = a.references | b.references
    return Value(
        a.kind | b.kind,
        references if len(references) <= MAX_REFERENCES else a.references,
        constants if constants is not None and 0 < len(constants) <= MAX_CONSTANTS else None,
        items,
        element,
        a.fed or b.fed,
        a.storage | b.storage,
        _either_under(a, b, a.true_under, b.true_under, True),
        _either_under(a, b, a.false_under, b.false_under, False),
        a.optional | b.optional,
        a.marks | b.marks if b.marks else a.marks,
        head,
        joined_by_name([*a.named, *b.named]) if b.named else a.named,
    )


def joined_by_name(entries: Iterable[tuple[str, Value]]) -> tuple[tuple[str, Value], ...]:
    found: dict[str, Value] = {}
    for name, value in entries:
        found[name] = join(found.get(name, NOTHING), value)
    return tuple((name, found[name]) for name in sorted(found))


def _either_under(a: Value, b: Value, first: frozenset[str], second: frozenset[str], truth: bool) -> frozenset[str]:
    """Join the tracers under which two tests give `truth`.

    A guard on one path counts as a guard. What it answers in eager mode is known only if both paths agree.
    """
    found = first | second
    if "eager" not in found or all("eager" in own or v.known_truth() is truth for v, own in ((a, first), (b, second))):
        return found
    return found - {"eager"}


def join_all(values: Iterable[Value]) -> Value:
    return functools.reduce(join, values, NOTHING)


def choose(a: Value, b: Value, place: Place) -> Value:
    """Return a value that is either `a` or `b`, where the branch on tensor values at `place` decides which."""
    if a.items is not None and b.items is not None and len(a.items) == len(b.items):
        return join(a, b).but(items=tuple(choose(x, y, place) for x, y in zip(a.items, b.items, strict=True)))
    value = join(a, b)
    if a.kind in (NO_KIND, Kind.UNBOUND) or b.kind in (NO_KIND, Kind.UNBOUND) or len(value.constants or ()) == 1:
        return value
    kind, optional = value.kind, value.optional
    if (a.may_be(Kind.NONE), a.only(Kind.NONE)) != (b.may_be(Kind.NONE), b.only(Kind.NONE)):
        optional |= {place}
    if value.may_be(NUMBERS) and not value.may_be(ARRAYS) and not value.references and not value.names():
        kind |= Kind.HOST
    return value.but(kind=kind, optional=optional, constants=value.constants if value.names() else None, fed=True)
