"""The expressions of a loop's vectorised form. Each is one tensor with an entry for every iteration."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

Condition = tuple["Term", bool]
"""A test, and the truth that it has."""

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}
INDEX, WHERE, EITHER, SAME = "{0}[{1}]", "torch.where({0}, {1}, {2})", "{1} if {0} else {2}", "{0}"
_KEEP_INTEGERS = {f"{{0}} {symbol} {{1}}" for symbol in _OPERATORS} | {INDEX}


class Unsupported(Exception):
    """The loop does something that has no vectorised form."""


@dataclasses.dataclass(eq=False)
class Term:
    """One expression of the vectorised form. `form` is source with `{0}`, `{1}` and so on for `args`."""

    graph: Graph
    form: str
    args: tuple[Term, ...]
    level: Level | None
    """Whose iterations it has an entry for. `None` for a value that is the same in all."""
    needs: tuple[Condition, ...]
    """The Python tests under which it can be evaluated."""
    category: str | None
    """`"int"` for a Python int or int64, `"bool"`, or `None` if that is not known."""
    name: str = ""

    @property
    def literal(self) -> int | None:
        return int(self.form) if self.form.lstrip("-").isdigit() else None

    def named(self, name: str) -> Term:
        self.name = self.name or name
        return self

    def parts(self) -> set[Term]:
        """Return this term and all that it is computed from."""
        found, pending = {self}, [self]
        while pending:
            fresh = set(pending.pop().args) - found
            found |= fresh
            pending += fresh
        return found

    def __add__(self, other: Term | int) -> Term:
        return self.graph.arithmetic(self, "+", other)

    def __sub__(self, other: Term | int) -> Term:
        return self.graph.arithmetic(self, "-", other)

    def __mul__(self, other: Term | int) -> Term:
        return self.graph.arithmetic(self, "*", other)

    def __floordiv__(self, other: Term | int) -> Term:
        return self.graph.arithmetic(self, "//", other)

    def __mod__(self, other: Term | int) -> Term:
        return self.graph.arithmetic(self, "%", other)

    def __and__(self, other: Term) -> Term:
        return self.graph.pointwise("{0} & {1}", self, other, category="bool")

    def __or__(self, other: Term) -> Term:
        return self.graph.pointwise("{0} | {1}", self, other, category="bool")

    def __invert__(self) -> Term:
        if self.form == "~{0}":
            return self.args[0]
        return self.graph.pointwise("not {0}" if self.level is None else "~{0}", self, category="bool")

    def compare(self, symbol: str, other: Term | int) -> Term:
        test = self.graph.pointwise(f"{{0}} {symbol} {{1}}", self, other, category="bool")
        option = test.args[1].literal
        return test.named(f"{self.name}_is_{option}") if symbol == "==" and self.name and option in range(10) else test

    def long(self) -> Term:
        return self if self.category == "int" else self.graph.pointwise("{0}.long()", self, category="int")


@dataclasses.dataclass(eq=False)
class Level:
    """All the iterations of one loop, over all iterations of the loops around it, in the order in which they run."""

    graph: Graph
    parent: Level | None
    lengths: Term
    """How many iterations each one of `parent` holds."""
    name: str
    known_owner: Term | None = None

    @property
    def ancestry(self) -> list[Level]:
        return [self, *(self.parent.ancestry if self.parent else ())]

    @property
    def _is_regular(self) -> bool:
        return self.lengths.level is None

    @property
    def count(self) -> Term:
        if self._is_regular:
            return self.parent.count * self.lengths if self.parent else self.lengths
        return self.graph.term("{0}.shape[0]", self.owner, level=None, category="int")

    @property
    def index(self) -> Term:
        """Each iteration's number among all."""
        form = "torch.arange({0}, device={1})"
        return self.graph.term(form, self.count, self.graph.device, level=self, category="int").named(self.name)

    @property
    def owner(self) -> Term:
        """The number of the parent's iteration that each belongs to."""
        assert self.parent is not None
        if self.known_owner is not None:
            found = self.graph.term(SAME, self.known_owner, level=self, category="int")
        elif self._is_regular:
            found = self.graph.term("{0} // {1}", self.index, self.lengths, level=self, category="int")
        else:
            found = self.graph.term("torch.repeat_interleave({0})", self.lengths, level=self, category="int")
        return found.named(f"{self.parent.name}_of_{self.name}")

    @property
    def starts(self) -> Term:
        """For each iteration of the parent, the number of the first one that it holds."""
        if self.parent is None:
            return self.graph.constant(0)
        starts = self.parent.index * self.lengths if self._is_regular else self.graph.running_sum(self.lengths)
        return starts.named(f"first_{self.name}")

    @property
    def position(self) -> Term:
        """Each iteration's number within its own loop."""
        return (self.index - self.starts).named(f"{self.name}_offset")

    def spread(self, term: Term) -> Term:
        """Return `term` as a tensor with an entry for each iteration."""
        if term.level is not None:
            return self.graph.lift(term, self)
        dtype = ", dtype=torch.bool" if term.category == "bool" else ""
        form = f"torch.full_like({{0}}, {{1}}{dtype})"
        return self.graph.term(form, self.index, term, level=self, category=term.category)

    def reduce(self, how: str, values: Term) -> Term:
        """Return the `sum`, `amax` or `amin` of integer `values`, for each iteration of the parent."""
        values = self.spread(values)
        if self.parent is None:
            return self.graph.term(f"{{0}}.{how}()", values, level=None, category="int")
        if how == "sum":
            form = "torch.zeros_like({0}).scatter_add(0, {1}, {2})"
        else:
            form = f'torch.zeros_like({{0}}).scatter_reduce(0, {{1}}, {{2}}, "{how}", include_self=False)'
        return self.graph.term(form, self.parent.index, self.owner, values, level=self.parent, category="int")

    def sums_before(self, values: Term) -> Term:
        """Return for each iteration the sum of `values` over the earlier ones of its own loop."""
        sums = self.graph.running_sum(self.spread(values))
        return sums if self.parent is None else sums - self.graph.take(sums, self.graph.lift(self.starts, self))

    def read(self, values: Term, position: Term) -> Term:
        """Return the entry of `values` at `position` within the parent's iteration."""
        if values.level is not self or position is self.position:
            return values
        return self.graph.take(values, self.starts + position)


class Graph:
    """Makes terms, each only once, and collects what they assume and must check."""

    def __init__(self) -> None:
        self._terms: dict[Any, list[Term]] = {}
        self._levels: dict[Any, Level] = {}
        self.path: tuple[Condition, ...] = ()
        self.level: Level | None = None
        self.device = self.source("None")
        self.assumptions: dict[Term, None] = {}
        """Python tests on ranks and types, without which the vectorised form does not apply."""
        self.checks: dict[Term, None] = {}
        """Tests that fail where the loop raises."""

    def term(
        self, form: str, *args: Term, level: Level | None, category: str | None = None, can_fail: bool = False
    ) -> Term:
        """Return the term for `form` of `args`. One that `can_fail` is only evaluated on the present Python branch."""
        needs = [need for arg in args for need in arg.needs if form != EITHER or need[0] is not args[0]]
        if can_fail:
            needs += self.python_path
        made = self._terms.setdefault((form, args, level), [])
        known = next((term for term in made if set(term.needs) <= set(needs)), None)
        if known is None:
            made.append(known := Term(self, form, args, level, tuple(dict.fromkeys(needs)), category))
        return known

    def source(self, text: str) -> Term:
        return self.term(escaped(text), level=None)

    def constant(self, value: Term | int) -> Term:
        return value if isinstance(value, Term) else self.term(str(value), level=None, category="int")

    def inside(self, lengths: Term, name: str, parent: Level | None = None) -> Level:
        """Return the level of a loop of `lengths` iterations, within `parent` or the present level."""
        parent = parent or self.level
        lengths = self.if_active(lengths, 0)
        lengths = lengths if parent is None or lengths.level is None else self.lift(lengths, parent)
        return self._levels.setdefault((parent, lengths), Level(self, parent, lengths, name))

    @property
    def python_path(self) -> tuple[Condition, ...]:
        return tuple(condition for condition in self.path if condition[0].level is None)

    @property
    def active(self) -> Term | None:
        """Which iterations take the present branch. `None` if no test on tensor values leads here."""
        tests = [test if truth else ~test for test, truth in self.path if test.level is not None]
        return functools.reduce(operator.and_, tests) if tests else None

    def if_active(self, term: Term, otherwise: int) -> Term:
        """Return `term` for the iterations that take the present branch, and a harmless number for the others."""
        active = self.active
        return term if active is None else self.either(active, term, self.constant(otherwise))

    @contextlib.contextmanager
    def on_path(self, path: tuple[Condition, ...]) -> Iterator[None]:
        before, self.path = self.path, path
        try:
            yield
        finally:
            self.path = before

    def where(self, test: Term, truth: bool) -> contextlib.AbstractContextManager[None]:
        """Enter the branch on which `test` has this truth."""
        return self.on_path((*self.path, (test, truth)))

    def lift(self, term: Term, level: Level | None) -> Term:
        """Repeat each entry of `term` for the iterations of `level` that it holds."""
        if term.level is None or term.level is level:
            return term
        if level is None or term.level not in level.ancestry:
            raise Unsupported
        outer = self.lift(term, level.parent)
        if level.parent is not None and outer is level.parent.index:
            return level.owner
        return self.term(INDEX, outer, level.owner, level=level, category=term.category)

    def pointwise(self, form: str, *args: Term | int, category: str | None = None, can_fail: bool = False) -> Term:
        """Return an elementwise operation, on the innermost level of its arguments."""
        terms = [self.constant(arg) for arg in args]
        level = _innermost(terms)
        lifted = [self.lift(term, level) for term in terms]
        return self.term(form, *lifted, level=level, category=category, can_fail=can_fail or level is None)

    def arithmetic(self, left: Term, symbol: str, other: Term | int) -> Term:
        """Return `left <symbol> other`, with constants folded and identities left out."""
        right, divides = self.constant(other), symbol in ("//", "%")
        if left.literal is not None and right.literal is not None and (right.literal or not divides):
            return self.constant(_OPERATORS[symbol](left.literal, right.literal))
        if left.category != "bool" and right.literal == _RIGHT_IDENTITIES.get(symbol, ""):
            return left
        if right.category == "int" and (left.literal, symbol) in ((0, "+"), (1, "*")):
            return right
        if right.category == "int" and (left.literal, symbol) == (0, "*"):
            return left
        if symbol == "+" and right.form == "{0} % {1}" and left.form == "{0} * {1}":
            (quotient, factor), (dividend, divisor) = left.args, right.args
            if quotient.form == "{0} // {1}" and quotient.args == right.args and factor is divisor:
                return dividend  # From `a // b * b + a % b`.
        if symbol == "+" and right.literal is not None and right.literal < 0:
            return left - abs(right.literal)
        if symbol == "%" and left.level and not right.level and any(".shape[" in part.form for part in right.parts()):
            return left - left // right * right  # ONNX cannot convert a remainder by a dynamic size.
        if divides and right.level is not None:
            right = self.if_active(right, 1)
        category = "int" if left.category == right.category == "int" else None
        return self.pointwise(f"{{0}} {symbol} {{1}}", left, right, category=category, can_fail=divides)

    def either(self, test: Term, first: Term, second: Term) -> Term:
        """Return `first` where `test` holds, and else `second`."""
        if first is second:
            return first
        category = first.category if first.category == second.category else None
        if test.level is not None:
            return self.pointwise(WHERE, test, first, second, category=category)
        level = _innermost([first, second])
        arms = [level.spread(arm) if level else arm for arm in (first, second)]
        return self.term(EITHER, test, *arms, level=level, category=category)

    def take(self, values: Term, index: Term) -> Term:
        """Return `values[index]`. Iterations that do not take the present branch read the first entry."""
        index = self.if_active(index, 0)
        return self.term(INDEX, values, index, level=index.level, category=values.category, can_fail=True)

    def running_sum(self, values: Term) -> Term:
        """Return for each entry the sum of all earlier ones."""
        return self.pointwise("{0}.cumsum(0) - {0}", values, category="int")

    def product(self, sizes: Any) -> Term:
        return functools.reduce(operator.mul, sizes, self.constant(1))

    def check(self, test: Term | None) -> None:
        """Reject the input unless `test` holds on the present branch. `None` never holds."""
        if (active := self.active) is not None:
            test = ~active if test is None else ~active | test
        test = test or self.source("False")
        self.checks[self.term(SAME, test, level=test.level, can_fail=True)] = None

    def assume(self, form: str, *args: Term) -> None:
        """Make a Python test a condition for using the vectorised form."""
        self.assumptions[self.term(form, *args, level=None, can_fail=True)] = None

    def integer(self, term: Term) -> Term:
        """Return `term` as an int64, on the assumption that what it is computed from holds integers."""
        if term.category is not None:
            return term if term.level is None else term.long()
        if term.level is None:
            self.assume("isinstance({0}, (int, torch.SymInt))", term)
            return self.term(SAME, term, level=None, category="int")
        if term.form.startswith("{0}[") and term.args[0].level is None:
            self.assume("not {0}.is_floating_point()", term.args[0])
        elif term.form == EITHER:
            for truth, arm in zip((True, False), term.args[1:], strict=True):
                with self.where(term.args[0], truth):
                    self.integer(arm)
        elif term.form in _KEEP_INTEGERS:
            for operand in term.args:
                self.integer(operand)
        else:
            raise Unsupported
        return term.long()


def _innermost(terms: Iterable[Term]) -> Level | None:
    return max((term.level for term in terms if term.level), key=lambda level: len(level.ancestry), default=None)


def escaped(text: str) -> str:
    """Return a form or a template that gives `text` as it is."""
    return text.replace("{", "{{").replace("}", "}}")


def slots(start: int, count: int) -> str:
    """Return the part of a form that lists `count` arguments, such as `{1}, {2}`."""
    return ", ".join(f"{{{place}}}" for place in range(start, start + count))


def without(term: Term, carried: Term) -> Term:
    """Return `term - carried`, in a form that does not use `carried`."""
    graph, args = term.graph, term.args
    uses = [carried in arg.parts() for arg in args]
    if term is carried:
        return graph.constant(0)
    match term.form, uses:
        case "{0} + {1}", [True, False] | [False, True]:
            first, second = (without(arg, carried) if used else arg for arg, used in zip(args, uses, strict=True))
            return first + second
        case "{0} - {1}", [True, False]:
            return without(args[0], carried) - args[1]
        case "{0}", [True] if term.level is args[0].level:
            return without(args[0], carried)
        case "{0}.long()", [True]:
            return without(args[0], carried).long()
        case "{0}[{1}]", [True, False] if term.level and term.level.parent and args[1] is term.level.owner:
            return without(args[0], carried)
        case "torch.maximum({0}, {1})" | "torch.minimum({0}, {1})", [True, True] if term.level:
            rests = [term.level.spread(without(arg, carried)) for arg in args]
            return graph.pointwise(term.form, *rests, category="int")
        case form, [False, True, True] if form in (WHERE, EITHER):
            return graph.either(args[0], without(args[1], carried), without(args[2], carried))
        case form, [False, False, True] if "scatter_reduce" in form and args[2].level:
            return args[2].level.reduce("amax" if "amax" in form else "amin", without(args[2], carried))
    raise Unsupported
