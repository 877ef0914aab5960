"""Lists that a loop grows, and what joining them gives."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from rewriter.transforms.segments import layout, scans
from rewriter.transforms.segments.graph import EITHER, SAME, Graph, Level, Term, Unsupported, slots
from rewriter.transforms.segments.values import Array, Choice, Items, as_integer, as_items, choose, integral

_NOTHING = object()
"""What an iteration adds on a branch that appends nothing."""


@dataclasses.dataclass(frozen=True)
class GrowingList:
    """A Python list to which a loop appends."""

    level: Level | None
    """Where the list is made."""
    start: tuple[int, ...] = ()
    loop: Level | None = None
    """The loop that grows it."""
    added: tuple[tuple[str, Any], ...] = ()
    """What one iteration adds, as the name of the method and its argument."""
    last: Term | None = None
    """Its last item, if the loop reads that."""
    is_finished: bool = False
    """Whether that loop has ended. Another one of the same lengths has the same level, but adds its items later."""

    def with_added(self, graph: Graph, method: str, value: Any) -> GrowingList:
        if self.loop not in (None, graph.level) or graph.level is self.level or self.is_finished:
            raise Unsupported
        last = self.last and as_integer(graph, value if method == "append" else _last_of(graph, value))
        return dataclasses.replace(self, loop=graph.level, added=(*self.added, (method, value)), last=last)

    def merged(self, graph: Graph, test: Term, other: GrowingList) -> GrowingList:
        """Return the list that is this one where `test` holds, and else `other`."""
        if len({self.loop, other.loop} - {None}) > 1 or (self.level, self.start) != (other.level, other.start):
            raise Unsupported
        added = []
        pairs = itertools.zip_longest(self.added, other.added, fillvalue=("", _NOTHING))
        for (method, value), (other_method, other_value) in pairs:
            if method and other_method and method != other_method:
                raise Unsupported
            added.append((method or other_method, choose(graph, test, value, other_value)))
        last = self.last and other.last and graph.either(test, self.last, other.last)
        loop, is_finished = self.loop or other.loop, self.is_finished or other.is_finished
        return dataclasses.replace(self, loop=loop, added=tuple(added), last=last, is_finished=is_finished)

    def items(self, graph: Graph) -> Items:
        """Return the finished list, to loop over."""
        loop = self._finished(graph)
        match self.added:
            case [("append", item)] if not self.start and not isinstance(item, Choice):
                return Items(loop.lengths, lambda _: item, loop)
        raise Unsupported

    def cat(self, graph: Graph, dim: int) -> Array:
        """Return `torch.cat` of the finished list, inside another loop."""
        loop, piece = self._finished(graph), self._piece(graph, dim)
        dim = layout.dimension(dim, len(piece.shape))
        level, terms = scans.joined(graph, loop, piece, dim)
        graph.check(loop.lengths.compare(">", 0))
        total = loop.reduce("sum", level.lengths).named("joined_length")
        whole = graph.inside(total, "item")
        whole.known_owner = graph.lift(loop.owner, level)

        def row(term: Term) -> Array:
            values = graph.term(SAME, term, level=whole, category="int")
            return Array((total,), lambda at: whole.read(values, at[0]), "int", piece.device)

        rows = [row(term.named("joined")) for term in terms]
        return layout.stack(graph, rows, 1 - dim) if len(piece.shape) == 2 else rows[0]

    def cat_outside(self, graph: Graph, dim: int) -> Term:
        """Return `torch.cat` of the list, after the outermost loop."""
        match self.added:
            case [(method, Choice(test, first, second))] if test.level is None and _NOTHING not in (first, second):
                arms = []
                for truth, value in ((True, first), (False, second)):
                    with graph.where(test, truth):
                        arms.append(dataclasses.replace(self, added=((method, value),)).cat_outside(graph, dim))
                return graph.term(EITHER, test, *arms, level=None)
        piece = self._piece(graph, dim)
        dim = layout.dimension(dim, len(piece.shape))
        assert self.loop is not None and piece.device is not None
        _, terms = scans.joined(graph, self.loop, piece, dim)
        joined = stacked(graph, terms, 1 - dim) if len(piece.shape) == 2 else terms[0]
        graph.check(self.loop.count.compare(">", 0))
        if piece.device is graph.device:
            return joined
        return graph.term("{0}.to({1})", joined, piece.device, level=joined.level)

    def numbers(self, graph: Graph) -> Term:
        """Return `torch.tensor` of the list, after the outermost loop."""
        if self.loop is None or not self.added:
            raise Unsupported
        match self.added:
            case [("append", item)] if not isinstance(item, Choice):
                values = self.loop.spread(as_integer(graph, item))
            case _:
                vectors = [_as_piece(graph, value, 0, numbers_by=method) for method, value in self.added]
                _, (values,) = scans.joined(graph, self.loop, layout.cat(graph, vectors, 0), 0)
        form = f"torch.cat([{{0}}.new_tensor({list(self.start)}), {{0}}])"
        return graph.term(form, values, level=values.level) if self.start else values

    def _finished(self, graph: Graph) -> Level:
        if self.loop is None or graph.level is not self.level or self.loop.parent is not self.level or graph.active:
            raise Unsupported
        return self.loop

    def _piece(self, graph: Graph, dim: int) -> Array:
        """Return all that one iteration adds, joined along `dim`."""
        if self.start or not self.added or any(method != "append" for method, _ in self.added):
            raise Unsupported
        return layout.cat(graph, [_as_piece(graph, value, dim) for _, value in self.added], dim)


def _last_of(graph: Graph, values: Any) -> Any:
    items = as_items(graph, values)
    graph.check(items.length.compare(">", 0))
    return items.at(items.length - 1)


def _as_vector(graph: Graph, method: str, value: Any) -> Array:
    items = Items(graph.constant(1), lambda _: value) if method == "append" else as_items(graph, value)
    return Array((items.length,), lambda at: as_integer(graph, items.at(at[0])), "int", graph.device)


def _as_piece(graph: Graph, value: Any, dim: int, numbers_by: str = "") -> Array:
    """Return one array for a value that depends on branches. A branch that adds nothing gives an empty one.

    For a list of numbers, `numbers_by` is the method that adds the value.
    """
    if not isinstance(value, Choice):
        piece = _as_vector(graph, numbers_by, value) if numbers_by else value
    else:
        options = value.first, value.second
        arms = [None if arm is _NOTHING else _as_piece(graph, arm, dim, numbers_by) for arm in options]
        known, zero = arms[0] or arms[1], graph.constant(0)
        assert known is not None
        shape = list(known.shape)
        shape[layout.dimension(dim, len(shape))] = zero
        empty = known.but(shape=tuple(shape), at=lambda _: zero)
        piece = choose(graph, value.test, *(arm or empty for arm in arms))
    if not isinstance(piece, Array) or piece.device is None:
        raise Unsupported
    return integral(graph, piece)


def stacked(graph: Graph, terms: Sequence[Term], dim: int) -> Term:
    return graph.term(f"torch.stack([{slots(0, len(terms))}], dim={dim})", *terms, level=terms[0].level)
