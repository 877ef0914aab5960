"""A tensor as a rule that computes its element at any index. It needs no memory, and so no bound on its sizes.

Every term takes an index past the end of an axis as the last place there. That makes a size of one broadcast, even
where only the running program knows that it is one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.emulation.number import Number, scalar_tensor
from rewriter.runtime.emulation.padded import along, data_of, padded, size_product
from rewriter.runtime.emulation.structure import Constant, Proxy
from rewriter.runtime.torchax.constants import torchax_tensor

Indices = Sequence[torch.Tensor]


class Term(Proxy):
    """The elements are `rule.value(term, indices, *operands)`. A size is an `int` or a `Number`."""

    def __init__(self, rule: Constant, shape: Sequence[Any], dtype: torch.dtype, operands: Sequence[Any]) -> None:
        self.rule = rule
        self.shape = tuple(shape)
        self.dtype = dtype
        self.operands = tuple(operands)
        self.latest: Any = None

    def parts(self) -> tuple[Any, ...]:
        return (self.rule, self.shape, self.dtype, self.operands)

    def at(self, indices: Indices) -> torch.Tensor:
        """Return the elements at `indices`, which broadcast against each other. Spare leading ones are ignored."""
        indices = list(indices)[len(indices) - len(self.shape) :]
        # A term that several others use is asked at the same indices by each.
        if self.latest is None or not indices or list(map(id, indices)) != list(map(id, self.latest[0])):
            values = self.rule.value(self, indices, *self.operands)
            self.latest = indices, values if indices and values.dim() else values.reshape([1] if indices else [])
        return self.latest[1]

    def inside(self, indices: Indices) -> list[torch.Tensor]:
        return [clamped(index, size) for index, size in zip(indices, self.shape, strict=True)]

    def computed(self, sizes: Sequence[Any]) -> Any:
        """Compute the tensor, broadcast to `sizes` and padded where need be. Each size must have a bound."""
        capacities = [size.bound if isinstance(size, Number) else size for size in sizes]
        values = self.at(
            [along(first_places(capacity), axis, len(capacities)) for axis, capacity in enumerate(capacities)]
        )
        return padded(
            values.expand(capacities).clone(), [size if isinstance(size, Number) else None for size in sizes]
        )


def new_term(rule: Callable[..., Any], shape: Sequence[Any], dtype: torch.dtype, *operands: Any) -> Term:
    return Term(Constant(rule.__name__, rule), shape, dtype, operands)


def is_unbounded(size: Any) -> bool:
    return isinstance(size, Number) and size.bound is None


def extent(size: Any) -> torch.Tensor:
    return torchax_tensor(scalar_tensor(size, "jax"))


def first_places(count: int) -> torch.Tensor:
    return torch.arange(count, device="jax")


def zeros_at(indices: Indices, dtype: torch.dtype) -> torch.Tensor:
    """Return zeros of the shape that `indices` broadcast to."""
    return torch.zeros_like(sum(indices, extent(0))).to(dtype)


def clamped(index: torch.Tensor, size: Any) -> torch.Tensor:
    return torch.minimum(index, extent(size) - 1).clamp(min=0)


def unraveled(place: torch.Tensor, shape: Sequence[Any]) -> list[torch.Tensor]:
    """Return the indices of the element that is at `place` in row-major order."""
    indices = []
    for size in [extent(size).clamp(min=1) for size in shape[:0:-1]]:
        indices.append(place % size)
        place = place // size
    return [place, *indices[::-1]] if shape else []


def _stored_at(term: Term, indices: Indices, data: torch.Tensor) -> torch.Tensor:
    return data[tuple(term.inside(indices))] if indices else data


def stored_term(tensor: Any) -> Term:
    """Return the term of a tensor or a `Padded`, as it is now."""
    data = torchax_tensor(data_of(tensor)).clone()
    if data.numel() == 0:  # No index is in range, and no element is used.
        data = data.new_zeros([max(size, 1) for size in data.shape])
    return new_term(_stored_at, tensor.shape, data.dtype, data)


def _ramp_at(term: Term, indices: Indices, start: torch.Tensor, step: int) -> torch.Tensor:
    return (term.inside(indices)[0] * step + start).to(term.dtype)


def ramp_term(start: Any, step: int, count: Any, dtype: torch.dtype) -> Term:
    return new_term(_ramp_at, [count], first_places(1).to(dtype).dtype, extent(start), step)


def _strided_at(term: Term, indices: Indices, source: Term, axes: Sequence[Any]) -> torch.Tensor:
    picked = []
    for axis, start, step in axes:
        if axis is None:
            picked.append(start.reshape(1))
        else:
            picked.append(indices[axis] if start is None else clamped(indices[axis], term.shape[axis]) * step + start)
    return source.at(picked)


def strided_term(source: Term, shape: Sequence[Any], axes: Sequence[Any]) -> Term:
    """Return the term of a view of `source`.

    For each axis of `source`, `axes` has the new axis that runs along it, or `(axis, start, step)`. An `axis` of
    `None` picks the one index `start`. The values repeat along a new axis that is not named.
    """
    full = [(part, None, 1) if isinstance(part, int) else (part[0], extent(part[1]), part[2]) for part in axes]
    return new_term(_strided_at, shape, source.dtype, source, full)


def _reshaped_at(term: Term, indices: Indices, source: Term) -> torch.Tensor:
    place = first_places(1)
    for index, size in zip(term.inside(indices), term.shape, strict=True):
        place = place * extent(size) + index
    return source.at(unraveled(place, source.shape))


def reshaped_term(source: Term, shape: Sequence[Any]) -> Term:
    """Return the term of `source.reshape(shape)`. One size may be -1."""
    given = [size for size in shape if isinstance(size, Number) or size != -1]
    rest = Number(extent(size_product(source.shape)) // extent(size_product(given)).clamp(min=1))
    opens = [[size.tensor for size in sizes if isinstance(size, Number)] for sizes in (source.shape, given)]
    fixed = [size_product([size for size in sizes if not isinstance(size, Number)]) for sizes in (source.shape, given)]
    if sorted(map(id, opens[0])) == sorted(map(id, opens[1])) and fixed[1]:
        rest = fixed[0] // fixed[1]
    elif len(opens[0]) == 1 and not opens[1] and fixed[0] == fixed[1]:
        rest = [size for size in source.shape if isinstance(size, Number)][0]
    shape = [size if isinstance(size, Number) or size != -1 else rest for size in shape]
    return new_term(_reshaped_at, shape, source.dtype, source)


def _chosen_at(term: Term, indices: Indices, taken: Term, first: Term, second: Term) -> torch.Tensor:
    return torch.where(taken.at(indices), first.at(indices), second.at(indices)).to(term.dtype)


def chosen_term(taken: Term, first: Term, second: Term, shape: Sequence[Any]) -> Term:
    return new_term(_chosen_at, shape, first.dtype, taken, first, second)


def _looked_up_at(term: Term, indices: Indices, source: Term, axis: int, index: Term) -> torch.Tensor:
    end = axis + len(index.shape)
    place = index.at(indices[axis:end])
    place = torch.where(place < 0, place + extent(source.shape[axis]), place)
    return source.at([*indices[:axis], place, *indices[end:]])


def looked_up_term(source: Term, axis: int, index: Term) -> Term:
    """Return the term of `source[:, ..., :, index]`, with `index` at `axis`."""
    shape = [*source.shape[:axis], *index.shape, *source.shape[axis + 1 :]]
    return new_term(_looked_up_at, shape, source.dtype, source, axis, index)


def _owner_at(term: Term, indices: Indices, ends: torch.Tensor) -> torch.Tensor:
    return torch.bucketize(term.inside(indices)[0], ends, right=True)


def owners_term(ends: torch.Tensor, total: Number) -> Term:
    """Return the term that gives each position the index of its run, for runs that end at `ends`."""
    return new_term(_owner_at, [total], ends.dtype, torchax_tensor(ends))


def laid_over(values: torch.Tensor, indices: Indices, piece: Term, axis: int, start: torch.Tensor) -> torch.Tensor:
    """Overwrite `values` with those of `piece`, from the index `start` of `axis` on."""
    own = piece.at([index - start if other == axis else index for other, index in enumerate(indices)])
    return torch.where(indices[axis] >= start, own.to(values.dtype), values)


def _joined_at(term: Term, indices: Indices, axis: int, pieces: Sequence[Term], starts: Indices) -> torch.Tensor:
    indices, values = term.inside(indices), first_places(1).to(term.dtype)
    for piece, start in zip(pieces, starts, strict=True):  # An empty piece is covered by the next.
        values = laid_over(values, indices, piece, axis, start)
    return values


def joined_term(pieces: Sequence[Term], lengths: Sequence[Any], axis: int, shape: Any, dtype: torch.dtype) -> Term:
    """Return the term of `torch.cat` of the first `lengths` rows of each piece. `shape` gives the other sizes."""
    edges = [sum(lengths[:place]) for place in range(len(lengths) + 1)]
    shape = [edges[-1] if other == axis else size for other, size in enumerate(shape)]
    return new_term(_joined_at, shape, dtype, axis, list(pieces), [extent(edge) for edge in edges[:-1]])
