"""Where formulas and streams meet, under jax: lists of formulas, and formulas that are read as lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.emulation.control import run_while
from rewriter.runtime.emulation.dispatch import DECLINED, Operation
from rewriter.runtime.emulation.formulas import Formula
from rewriter.runtime.emulation.number import Number
from rewriter.runtime.emulation.padded import data_of, is_tensor_like
from rewriter.runtime.emulation.streams import Pieces, Rows, Stream
from rewriter.runtime.emulation.structure import Constant, put_together
from rewriter.runtime.emulation.terms import Indices, Term, extent, laid_over, new_term, zeros_at


class Formulas(Stream):
    """Items whose terms all have one `layout`. Each column holds one tensor of that layout, for every item."""

    def __init__(self, layout: Constant, columns: Any) -> None:
        self.layout = layout
        self.columns = tuple(columns)
        self.length = self.columns[0].length

    def parts(self) -> tuple[Any, ...]:
        return (self.layout, self.columns)

    def capacity(self) -> int:
        return self.columns[0].capacity()

    def term_at(self, index: torch.Tensor) -> Term:
        return put_together(self.layout.key, [column.at(index) for column in self.columns])

    def at(self, index: torch.Tensor) -> Any:
        return Formula(self.term_at(index))

    def folded(self, axis: int, fold: Callable[..., Any], state: Any) -> tuple[torch.Tensor, Any]:
        """Replace `state` by `fold(state, term, start)` for each item. Return the total size along `axis` too."""

        def step(index: torch.Tensor, start: torch.Tensor, state: Any) -> Any:
            term = self.term_at(index)
            return index + 1 < self.length, (index + 1, start + extent(term.shape[axis]), fold(state, term, start))

        return run_while(self.length > 0, step, (extent(0), extent(0), state))[1:]

    def joined(self, axis: int, stack: bool) -> Any:
        if stack:
            return super().joined(axis, stack)
        first = self.term_at(extent(0))
        axis %= len(first.shape)
        total = Number(self.folded(axis, lambda state, term, start: state, None)[0])
        shape = [total if other == axis else size for other, size in enumerate(first.shape)]
        return Formula(new_term(_all_joined_at, shape, first.dtype, self, axis))


def _all_joined_at(term: Term, indices: Indices, items: Formulas, axis: int) -> torch.Tensor:
    indices = term.inside(indices)
    zeros = zeros_at(indices, term.dtype)
    return items.folded(axis, lambda values, piece, start: laid_over(values, indices, piece, axis, start), zeros)[1]


def _tolist_formula(operation: Operation) -> Any:
    return Rows(operation.args[0], True)


def _split_by_formula(operation: Operation) -> Any:
    """Handle `split`, with at most as many pieces as elements. More, of which some must be empty, give NaN."""
    data, axis = operation.args[0], operation.argument(2, "dim", 0)
    sizes = operation.argument(1, "split_size_or_sections", operation.kwargs.get("split_size"))
    if not is_tensor_like(data) or not isinstance(sizes, Formula) or not data.is_floating_point():
        return DECLINED
    count, most = sizes.shape[0].tensor, data_of(data).shape[axis]
    data = data * torch.where(count <= most, 1.0, float("nan")).to(data.dtype)
    return Pieces(data, sizes.term.computed([Number(count, most)]), axis)


FORMULA_STREAM_HANDLERS = {
    "tolist": _tolist_formula,
    **dict.fromkeys(("split", "split_with_sizes"), _split_by_formula),
}
