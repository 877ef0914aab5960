"""Reductions of a `Formula`. Along an unbounded size, a loop takes the elements a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.emulation.control import run_while
from rewriter.runtime.emulation.dispatch import DECLINED, Operation
from rewriter.runtime.emulation.formulas import mapped_term
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.terms import Indices, Term, extent, first_places, new_term, reshaped_term, zeros_at

_BLOCK = 1024


def _over_blocks(count: Any, fold: Callable[..., Any], start: Any) -> Any:
    """Replace `start` by `fold(start, places)` for each block of `count` places. The last block runs past the end."""
    size = extent(count)

    def step(first: torch.Tensor, state: Any) -> Any:
        return first + _BLOCK < size, (first + _BLOCK, fold(state, first_places(_BLOCK) + first))

    return run_while(size > 0, step, (torch.zeros_like(size), start))[1]


def _running_sum_at(term: Term, indices: Indices, vector: Term) -> torch.Tensor:
    wanted = term.inside(indices)[0]

    def fold(state: Any, places: torch.Tensor) -> Any:
        sums = (state[0] + vector.at([places]).expand(_BLOCK).cumsum(0)).to(term.dtype)
        found = sums[(wanted - places[0]).clamp(0, _BLOCK - 1)]
        return sums[-1].clone(), torch.where(wanted >= places[0], found, state[1])

    return _over_blocks(term.shape[0], fold, (zeros_at([], term.dtype), zeros_at(indices, term.dtype)))[1]


def _summands(operation: Operation) -> Term:
    source = operation.args[0]
    dtype = operation.kwargs.get("dtype") or (source.dtype if source.is_floating_point() else torch.int64)
    return mapped_term("to", lambda values, dtype: values.to(dtype), source.shape, source.term, dtype)


def _cumsum_formula(operation: Operation) -> Any:
    vector = _summands(operation)
    return new_term(_running_sum_at, vector.shape, vector.dtype, vector) if len(vector.shape) == 1 else DECLINED


def _summed_at(term: Term, indices: Indices, source: Term, axis: int) -> torch.Tensor:
    size = source.shape[axis]

    def fold(total: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        outer = [index.unsqueeze(-1) for index in indices]
        values = source.at([*outer[:axis], places, *outer[axis:]])
        return total + torch.where(places < extent(size), values, torch.zeros_like(values)).sum(-1).to(term.dtype)

    nothing = zeros_at(indices, term.dtype)
    return _over_blocks(size, fold, nothing) if isinstance(size, Number) else fold(nothing, first_places(size))


def _sum_formula(operation: Operation) -> Any:
    source, axis = _summands(operation), operation.argument(1, "dim")
    if operation.argument(2, "keepdim") or axis is not None and not isinstance(axis, int):
        return DECLINED
    source, axis = (reshaped_term(source, [-1]), 0) if axis is None else (source, axis % len(source.shape))
    return new_term(_summed_at, [*source.shape[:axis], *source.shape[axis + 1 :]], source.dtype, source, axis)


def _extreme_formula(operation: Operation) -> Any:
    if len(operation.args) + len(operation.kwargs) > 1:
        return DECLINED
    vector, name = reshaped_term(operation.args[0].term, [-1]), operation.name[-3:]

    def fold(best: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return getattr(torch.cat([best.reshape(1), vector.at([places])]), name)()

    return _over_blocks(vector.shape[0], fold, vector.at([first_places(1)]).reshape(()))


FORMULA_SUM_HANDLERS = {
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme_formula),
    "sum": _sum_formula,
    "cumsum": _cumsum_formula,
}
