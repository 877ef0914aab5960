"""Operations that need all the elements of an array or a sequence. Each enumerates them in a level of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from rewriter.transforms.segments.graph import Graph, Level, Term, Unsupported
from rewriter.transforms.segments.layout import check_equal, ravel, unravel
from rewriter.transforms.segments.values import Array, Items, as_integer, integral, number

MAX_UNROLLED = 4
_PAIRWISE = {"sum": "{0} + {1}", "amax": "torch.maximum({0}, {1})", "amin": "torch.minimum({0}, {1})"}


def unconditional(graph: Graph, lengths: Term, name: str) -> Level:
    """Return a level whose entries are read back by position. Refuse in a branch, where it might have none."""
    if graph.active is not None:
        raise Unsupported
    return graph.inside(lengths, name)


def reduce(graph: Graph, array: Array, how: str, dims: Sequence[int]) -> Array:
    """Return the `sum`, `amax` or `amin` over `dims`."""
    array = array if (array.category, how) == ("bool", "sum") else integral(graph, array)
    kept = [dim for dim in range(len(array.shape)) if dim not in dims]
    short = [dim for dim in dims if 0 < (array.shape[dim].literal or 0) <= MAX_UNROLLED]
    long = [dim for dim in dims if dim not in short]
    sizes, long_sizes = [array.shape[dim] for dim in kept], [array.shape[dim] for dim in long]
    outer = unconditional(graph, graph.product(sizes), "result") if kept else graph.level
    assert outer is not None
    if how != "sum":
        graph.check(graph.product(long_sizes).compare(">", 0))
    inner = graph.inside(graph.product(long_sizes).named("element_counts"), "element", outer)
    indices = dict(zip(kept, unravel(graph, outer.position, sizes), strict=True))
    terms = []
    with graph.on_path(graph.python_path):  # The level holds only the elements of this branch.
        indices |= zip(long, unravel(graph, inner.position, long_sizes), strict=True)
        for places in itertools.product(*(range(array.shape[dim].literal or 0) for dim in short)):
            indices |= zip(short, map(graph.constant, places), strict=True)
            terms.append(inner.spread(array.at([indices[dim] for dim in sorted(indices)])).long())
    values = functools.reduce(lambda *pair: graph.pointwise(_PAIRWISE[how], *pair, category="int"), terms)
    results = inner.reduce(how, values)

    def at(indices: Sequence[Term]) -> Term:
        return outer.read(results, ravel(graph, indices, sizes)) if kept else results

    return Array(tuple(sizes), at, "int", array.device, object())


def cumsum(graph: Graph, vector: Array) -> Array:
    vector = vector if vector.category == "bool" else integral(graph, vector)
    level = unconditional(graph, vector.shape[0], "entry")
    values = level.spread(vector.at([level.position])).long()
    sums = level.sums_before(values) + values
    return Array(vector.shape, lambda indices: level.read(sums, indices[0]), "int", vector.device, object())


def _kept(graph: Graph, level: Level, flags: Term, name: str) -> tuple[Level, Term]:
    """Return the level of the iterations that have a flag, and the number that each has in `level`."""
    kept = graph.inside(level.reduce("sum", flags.long()).named(f"{name}_counts"), name)
    numbers = graph.term("{0}.nonzero()[:, 0]", flags, level=kept, category="int").named(f"{name}_index")
    kept.known_owner = kept.known_owner or graph.take(level.owner, numbers)
    return kept, numbers


def nonzero(graph: Graph, mask: Array) -> Array:
    """Return the positions at which a mask of one dimension is true."""
    positions = mask.but(at=lambda indices: indices[0], category="int")
    return masked(graph, positions, mask)


def masked(graph: Graph, vector: Array, mask: Array) -> Array:
    if mask.category != "bool" or len(mask.shape) != 1:
        raise Unsupported
    check_equal(graph, vector.shape[0], mask.shape[0])
    level = unconditional(graph, mask.shape[0], "entry")
    kept, numbers = _kept(graph, level, level.spread(mask.at([level.position])), "selected")
    path = graph.path

    def at(indices: Sequence[Term]) -> Term:
        with graph.on_path(path):
            values = graph.take(level.spread(vector.at([level.position])), numbers)
        return kept.read(values, indices[0])

    return vector.but(shape=(kept.lengths,), at=at, memory=object())


def groupby(graph: Graph, items: Items, key: Callable[[Any], Any]) -> Items:
    """Return the runs of items with equal keys, as pairs of the key and the run."""
    level = unconditional(graph, items.length, "item")
    keys = level.spread(as_integer(graph, key(items.at(level.position)))).named("keys")
    previous = graph.take(keys, graph.pointwise("{0}.clamp(min=0)", level.index - 1))
    is_first = (level.position.compare("==", 0) | keys.compare("!=", previous)).named("starts_run")
    runs, firsts = _kept(graph, level, is_first, "run")
    run_of_item = graph.pointwise("{0}.cumsum(0)", is_first.long(), category="int") - 1
    run_of_item.named("run_of_item")
    form = "torch.zeros_like({0}).scatter_add(0, {1}, torch.ones_like({1}))"
    sizes = graph.term(form, firsts, run_of_item, level=runs, category="int").named("run_length")
    start = graph.take(level.position, firsts)
    pair = (number(graph.take(keys, firsts)), Items(sizes, lambda index: items.at(start + index)))
    return Items(runs.lengths, lambda _: pair, runs)


def joined(graph: Graph, loop: Level, piece: Array, dim: int) -> tuple[Level, list[Term]]:
    """Return the level of all the pieces' places along `dim`, and a term for each place of a short other dimension."""
    others = [size.literal or 0 for other, size in enumerate(piece.shape) if other != dim]
    if len(others) > 1 or not all(0 < size <= 2 * MAX_UNROLLED for size in others):
        raise Unsupported
    level = graph.inside(piece.shape[dim].named("lengths"), "place", loop)
    rests = [[graph.constant(place)] for place in range(others[0])] if others else [[]]
    return level, [level.spread(piece.at([*rest[:dim], level.position, *rest[dim:]])) for rest in rests]
