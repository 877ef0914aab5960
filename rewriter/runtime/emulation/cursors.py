"""Iterators that a loop inside the graph advances: their position is a tensor."""

from __future__ import annotations

from typing import Any

import torch

from rewriter.runtime.core.tracers import is_tracing, under_jax
from rewriter.runtime.core.untraceable import UNBOUND, Untraceable
from rewriter.runtime.emulation.dispatch import allows_real_sizes, realize, require
from rewriter.runtime.emulation.formulas import is_array_like
from rewriter.runtime.emulation.indexing import as_size
from rewriter.runtime.emulation.number import Number, scalar_tensor
from rewriter.runtime.emulation.predicates import truth
from rewriter.runtime.emulation.selection import select
from rewriter.runtime.emulation.streams import Stream, as_stream
from rewriter.runtime.emulation.structure import MutableProxy


class Cursor(MutableProxy):
    def __init__(self, items: Stream, position: torch.Tensor) -> None:
        self.items = items
        self.position = position

    def parts(self) -> tuple[Any, ...]:
        return (self.items, self.position)

    def plain(self) -> Any:
        raise Untraceable("tensor values decide where an iterator stands")

    def become(self, other: Any) -> None:
        self.position = other.position

    def take(self, wanted: Any) -> Any:
        """Return the next item, and advance only where `wanted` holds."""
        wanted = scalar_tensor(wanted, self.items.device) if isinstance(wanted, bool) else wanted
        require((self.position < self.items.length) | ~wanted, "an iterator has no item left")
        item = self.items.at(torch.minimum(self.position, self.items.length - 1))
        self.position = self.position + wanted
        return item


def cursor(items: Any) -> Any:
    """Return `iter(items)`, or while tracing an iterator whose position is a tensor, for use with `advance`."""
    if not is_tracing() or not (allows_real_sizes() or under_jax() and is_array_like(items)):
        return iter(realize(items))
    stream = as_stream(items, None)
    return Cursor(stream, torch.zeros_like(stream.length))


def advance(iterators: Any, *key: Any) -> Any:
    """Return `next(iterators)`, or `next(iterators[key])`. While tracing, tensor values may decide the key."""
    options = list(iterators.items() if isinstance(iterators, dict) else enumerate(iterators)) if key else []
    options = [(name, option) for name, option in options if isinstance(option, Cursor)]
    number = as_size(key[0]) if options else None
    if not isinstance(number, Number):
        chosen = iterators[realize(key[0])] if key else iterators
        return chosen.take(True) if isinstance(chosen, Cursor) else next(chosen)
    flags, item = [truth(number == name) for name, _ in options], UNBOUND
    require(torch.stack(flags).any(), "there is no iterator for this key")
    for flag, (_, option) in zip(flags, options, strict=True):
        item = select(flag, option.take(flag), item)
    return item
