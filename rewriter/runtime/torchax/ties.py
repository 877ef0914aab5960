"""`topk` under jax, choosing among equal scores as torch does on a CPU.

jax prefers the first of equal scores. torch takes whichever the C++ library's selection leaves in front, so a router
that starts from zero weights, or scores that were masked to one value, would pick other experts or other rows. The
functions below make the moves of libstdc++ on one row. `keys` ranks its scores, best first, and `order` is the
permutation so far.
"""

from __future__ import annotations

import sys
from typing import Any

_SHORT_SELECTION, _SHORT_SORT, _HEAP_RATIO = 3, 16, 64


def jax_top_places(scores: Any, k: int, largest: bool, ordered: bool) -> Any:
    """Return the indices that `torch.topk` gives along the last axis of the jax array `scores`."""
    jax = sys.modules["jax"]
    jnp, rows = jax.numpy, jax.lax.stop_gradient(scores).reshape(-1, scores.shape[-1])
    flipped = -rows if jnp.issubdtype(rows.dtype, jnp.floating) else ~rows
    best, places = jax.lax.top_k(rows if largest else flipped, min(k + 1, rows.shape[1]))

    def like_torch(row: Any) -> Any:
        ranks = jnp.searchsorted(jnp.sort(row), row)
        keys = -ranks if largest else ranks
        return _by_heap(keys, k) if k * _HEAP_RATIO <= row.shape[0] else _by_partitions(keys, k, ordered)

    is_clear = (best[:, :-1] > best[:, 1:]).all() & (rows == rows).all()
    places = jax.lax.cond(is_clear, lambda: places[:, :k], lambda: jax.vmap(like_torch)(rows).astype(places.dtype))
    return places.reshape(*scores.shape[:-1], k)


def _partitioned(keys: Any, order: Any, first: Any, last: Any) -> tuple[Any, Any]:
    """Split `order[first:last]` around the median of three. Return that order, and the second part's start."""
    jnp, size = sys.modules["jax"].numpy, keys.shape[0]
    a, b, c = first + 1, first + (last - first) // 2, last - 1
    x, y, z = keys[order[a]], keys[order[b]], keys[order[c]]
    median = jnp.where(x < y, jnp.where(y < z, b, jnp.where(x < z, c, a)), jnp.where(x < z, a, jnp.where(y < z, c, b)))
    order = order.at[first].set(order[median]).at[median].set(order[first])
    # Two cursors run towards each other, and exchange the n-th item that stops the one with the n-th of the other.
    places, values = jnp.arange(size), keys[order]
    inside = (places > first) & (places < last)
    left = jnp.sort(jnp.where(inside & (values >= values[first]), places, size))
    right = jnp.sort(jnp.where(inside & (values <= values[first]), places, -1))[::-1]
    swaps = left < right
    moved = order.at[jnp.where(swaps, left, size)].set(order[right], mode="drop")
    moved = moved.at[jnp.where(swaps, right, size)].set(order[left], mode="drop")
    return moved, jnp.where(swaps, right, left).min(where=swaps | (places == swaps.sum()), initial=size)


def _insertion_sorted(keys: Any, order: Any, first: Any, last: Any) -> Any:
    jnp, size = sys.modules["jax"].numpy, keys.shape[0]
    places = jnp.arange(size)
    return order[jnp.argsort(jnp.where(places < first, -size, jnp.where(places < last, keys[order], size)))]


def _by_partitions(keys: Any, k: int, ordered: bool) -> Any:
    """Select as `std::nth_element` does, followed by `std::sort` of what lies before that element."""
    jax = sys.modules["jax"]
    jnp = jax.numpy

    def narrow(state: Any) -> Any:
        order, cut = _partitioned(keys, *state)
        return order, jnp.where(cut < k, cut, state[1]), jnp.where(cut < k, state[2], cut)

    start = (jnp.arange(keys.shape[0]), 0, keys.shape[0])
    order = _insertion_sorted(keys, *jax.lax.while_loop(lambda s: s[2] - s[1] > _SHORT_SELECTION, narrow, start))
    if not ordered:
        return order[:k]

    def split(state: Any) -> Any:
        order, edges = state
        longest = jnp.diff(edges).argmax()
        order, cut = _partitioned(keys, order, edges[longest], edges[longest + 1])
        return order, jnp.sort(edges.at[-1].set(cut))

    if k - 1 > _SHORT_SORT:
        edges = jnp.full(k + 1, k - 1).at[0].set(0)
        order = jax.lax.while_loop(lambda s: jnp.diff(s[1]).max() > _SHORT_SORT, split, (order, edges))[0]
    return _insertion_sorted(keys, order, 0, k - 1)[:k]


def _sifted(keys: Any, heap: Any, top: Any, size: Any, item: Any) -> Any:
    """Put `item` in the place of `heap[top]`: the hole sinks to a leaf, and the item rises from there."""
    jax = sys.modules["jax"]

    def sink(state: Any) -> Any:
        heap, hole = state
        child = 2 * hole + 2
        child = child - ((child >= size) | (keys[heap[child]] < keys[heap[child - 1]]))
        return heap.at[hole].set(heap[child]), child

    def rise(state: Any) -> Any:
        heap, hole = state
        return heap.at[hole].set(heap[(hole - 1) // 2]), (hole - 1) // 2

    sunk = jax.lax.while_loop(lambda s: 2 * s[1] + 1 < size, sink, (heap, top))
    heap, hole = jax.lax.while_loop(lambda s: (s[1] > top) & (keys[s[0][(s[1] - 1) // 2]] < keys[item]), rise, sunk)
    return heap.at[hole].set(item)


def _by_heap(keys: Any, k: int) -> Any:
    """Select as `std::partial_sort` does."""
    jax = sys.modules["jax"]
    loop = jax.lax.fori_loop

    def build(step: Any, heap: Any) -> Any:
        return _sifted(keys, heap, k // 2 - 1 - step, k, heap[k // 2 - 1 - step])

    def offer(item: Any, heap: Any) -> Any:
        return jax.numpy.where(keys[item] < keys[heap[0]], _sifted(keys, heap, 0, k, item), heap)

    def pop(step: Any, heap: Any) -> Any:
        return _sifted(keys, heap.at[k - step].set(heap[0]), 0, k - step, heap[k - step])

    return loop(1, k, pop, loop(k, keys.shape[0], offer, loop(0, k // 2, build, jax.numpy.arange(k))))
