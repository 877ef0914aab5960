"""Operations that rearrange the elements of an array, as arithmetic on its indices."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rewriter.transforms.segments.graph import Graph, Term, Unsupported
from rewriter.transforms.segments.values import Array, choose, integral


def dimension(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise Unsupported
    return dim % rank


def unravel(graph: Graph, flat: Term, sizes: Sequence[Term]) -> list[Term]:
    indices = []
    for size in sizes[:0:-1]:
        indices.append(graph.constant(0) if size.literal == 1 else flat % size)
        flat = flat // size
    return [flat, *indices[::-1]] if sizes else []


def ravel(graph: Graph, indices: Sequence[Term], sizes: Sequence[Term]) -> Term:
    flat = graph.constant(0)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index
    return flat


def check_equal(graph: Graph, first: Term, second: Term) -> None:
    if first is not second:
        graph.check(first.compare("==", second))


def check_size(graph: Graph, size: Term) -> Term:
    if size.literal is None or size.literal < 0:
        graph.check(size.compare(">=", 0))
    return size


def reshape(graph: Graph, array: Array, sizes: Sequence[Term]) -> Array:
    """Return `array` with another shape. The dimensions that stay at either end keep their indices."""
    old, new = list(array.shape), list(sizes)
    front = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b), min(len(old), len(new)))
    pairs = list(zip(old[front:][::-1], new[front:][::-1], strict=False))
    back = next((i for i, (a, b) in enumerate(pairs) if a is not b), len(pairs))
    source, middle = old[front : len(old) - back], slice(front, len(new) - back)
    given = [check_size(graph, size) for size in new[middle] if size.literal != -1]
    total = graph.product(source)
    if len(given) < len(new[middle]):
        new = [total // graph.product(given) if size.literal == -1 else size for size in new]
    check_equal(graph, graph.product(new[middle]), total)

    def at(indices: Sequence[Term]) -> Term:
        inner = unravel(graph, ravel(graph, indices[middle], new[middle]), source)
        return array.at([*indices[:front], *inner, *indices[middle.stop :]])

    return array.but(shape=tuple(new), at=at)


def flatten(graph: Graph, array: Array, first: int = 0, last: int = -1) -> Array:
    first, last = dimension(first, len(array.shape)), dimension(last, len(array.shape))
    return reshape(graph, array, [*array.shape[:first], graph.constant(-1), *array.shape[last + 1 :]])


def permute(array: Array, dims: Sequence[int]) -> Array:
    order = [dimension(dim, len(array.shape)) for dim in dims]
    if sorted(order) != list(range(len(array.shape))):
        raise Unsupported
    return array.but(
        shape=tuple(array.shape[dim] for dim in order),
        at=lambda indices: array.at([indices[order.index(dim)] for dim in range(len(order))]),
    )


def transpose(array: Array, first: int, second: int) -> Array:
    order = list(range(len(array.shape)))
    first, second = dimension(first, len(order)), dimension(second, len(order))
    order[first], order[second] = second, first
    return permute(array, order)


def unsqueeze(graph: Graph, array: Array, dim: int) -> Array:
    dim = dimension(dim, len(array.shape) + 1)
    shape = (*array.shape[:dim], graph.constant(1), *array.shape[dim:])
    return array.but(shape=shape, at=lambda indices: array.at([*indices[:dim], *indices[dim + 1 :]]))


def select(array: Array, dim: int, index: Term) -> Array:
    shape = (*array.shape[:dim], *array.shape[dim + 1 :])
    return array.but(shape=shape, at=lambda indices: array.at([*indices[:dim], index, *indices[dim:]]))


def with_rank(graph: Graph, array: Array, rank: int) -> Array:
    if rank < len(array.shape):
        raise Unsupported
    return array if rank == len(array.shape) else with_rank(graph, unsqueeze(graph, array, 0), rank)


def expand(graph: Graph, array: Array, sizes: Sequence[Term]) -> Array:
    """Broadcast the sizes that are written as 1. Any other must equal the wanted one."""
    source = with_rank(graph, array, len(sizes))
    shape = [own if size.literal == -1 else size for own, size in zip(source.shape, sizes, strict=True)]
    if any(own.literal != 1 and own is not size for own, size in zip(source.shape, shape, strict=True)):
        raise Unsupported
    zero = graph.constant(0)
    return source.but(
        shape=tuple(shape),
        at=lambda at: source.at([zero if own.literal == 1 else i for own, i in zip(source.shape, at, strict=True)]),
        memory=None,
    )


def broadcast(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    rank = max(len(array.shape) for array in arrays)
    columns = zip(*(with_rank(graph, array, rank).shape for array in arrays), strict=True)
    shape = [next((size for size in column if size.literal != 1), column[0]) for column in columns]
    return [expand(graph, array, shape) for array in arrays]


def repeat(graph: Graph, array: Array, counts: Sequence[Term]) -> Array:
    source = with_rank(graph, array, len(counts))
    pairs = [(size, check_size(graph, count)) for size, count in zip(source.shape, counts, strict=True)]

    def at(indices: Sequence[Term]) -> Term:
        return source.at([i if n.literal == 1 else i % size for i, (size, n) in zip(indices, pairs, strict=True)])

    return source.but(shape=tuple(size * count for size, count in pairs), at=at, memory=object())


def repeat_interleave(graph: Graph, array: Array, count: Term) -> Array:
    source = flatten(graph, array)
    shape = (source.shape[0] * check_size(graph, count),)
    return source.but(shape=shape, at=lambda indices: source.at([indices[0] // count]), memory=object())


def meshgrid(vectors: Sequence[Array]) -> tuple[Array, ...]:
    shape = tuple(vector.shape[0] for vector in vectors)

    def along(dim: int) -> Array:
        return vectors[dim].but(shape=shape, at=lambda indices: vectors[dim].at([indices[dim]]), memory=None)

    return tuple(map(along, range(len(vectors))))


def stack(graph: Graph, arrays: Sequence[Array], dim: int) -> Array:
    arrays = [integral(graph, array) for array in arrays]
    first = _alike(graph, arrays)
    dim = dimension(dim, len(first.shape) + 1)

    def at(indices: Sequence[Term]) -> Term:
        which, rest = indices[dim], [*indices[:dim], *indices[dim + 1 :]]
        if which.literal is not None:
            return arrays[which.literal].at(rest)
        found = arrays[-1].at(rest)
        for place in reversed(range(len(arrays) - 1)):
            found = graph.either(which.compare("==", place), arrays[place].at(rest), found)
        return found

    return first.but(
        shape=(*first.shape[:dim], graph.constant(len(arrays)), *first.shape[dim:]), at=at, memory=object()
    )


def cat(graph: Graph, arrays: Sequence[Array], dim: int) -> Array:
    dim = dimension(dim, len(arrays[0].shape))
    arrays = [integral(graph, array) for array in arrays]
    first = _alike(graph, arrays, dim)
    if len(arrays) == 1:
        return first.but(memory=object())
    rest, length = cat(graph, arrays[1:], dim), first.shape[dim]
    shape = (*first.shape[:dim], length + rest.shape[dim], *first.shape[dim + 1 :])
    shifted = rest.but(shape=shape, at=lambda at: rest.at([*at[:dim], at[dim] - length, *at[dim + 1 :]]))

    def at(indices: Sequence[Term]) -> Term:
        return choose(graph, indices[dim].compare("<", length), first.but(shape=shape), shifted).at(indices)

    return first.but(shape=shape, at=at, memory=object())


def _alike(graph: Graph, arrays: Sequence[Array], apart_from: int | None = None) -> Array:
    """Return the first array, after checking that all have its shape."""
    if any(len(array.shape) != len(arrays[0].shape) for array in arrays):
        raise Unsupported
    for array in arrays[1:]:
        for dim, sizes in enumerate(zip(arrays[0].shape, array.shape, strict=True)):
            if dim != apart_from:
                check_equal(graph, *sizes)
    return arrays[0]


def pad(graph: Graph, array: Array, amounts: Sequence[Term], fill: Term) -> Array:
    """Pad `array` by the `amounts` of `F.pad`. A negative one cuts the array, as there."""
    array = integral(graph, array)
    if len(amounts) % 2 or len(amounts) > 2 * len(array.shape):
        raise Unsupported
    sides = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
    sides = [(graph.constant(0), graph.constant(0))] * (len(array.shape) - len(sides)) + sides

    def at(indices: Sequence[Term]) -> Term:
        inner = [index - left for index, (left, _) in zip(indices, sides, strict=True)]
        tests = [index.compare(">=", 0) for index, (left, _) in zip(inner, sides, strict=True) if left.literal != 0]
        tests += [i.compare("<", n) for i, n, (_, r) in zip(inner, array.shape, sides, strict=True) if r.literal != 0]
        if not tests:
            return array.at(inner)
        is_inside = functools.reduce(Term.__and__, tests)
        with graph.where(is_inside, True):
            found = array.at(inner)
        return graph.either(is_inside, found, fill)

    shape = [size + left + right for size, (left, right) in zip(array.shape, sides, strict=True)]
    return array.but(shape=tuple(shape), at=at, memory=object())
