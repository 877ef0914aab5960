"""Under jax, the pieces of a split whose sizes depend on data, once code that is not rewritten holds them.

They cannot have their real sizes. Such code may still join all of them again, or return them from the model. The
caller then gets equal shares of the whole, full of NaN if the real pieces are not equal.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from rewriter.runtime.core.tracers import jax_environment, under_jax
from rewriter.runtime.core.untraceable import Untraceable
from rewriter.runtime.emulation.number import scalar_tensor
from rewriter.runtime.emulation.padded import Padded
from rewriter.runtime.torchax.constants import torchax_indexable, torchax_tensor

_NO_SIZE = "the size of a tensor depends on data"


class _Split:
    def __init__(self, whole: torch.Tensor, axis: int, sizes: list[Any]) -> None:
        self.whole, self.axis, self.sizes = whole, axis % whole.dim(), sizes

    def share(self, index: int) -> Any:
        size, rest = divmod(self.whole.shape[self.axis], len(self.sizes))
        if rest or not self.whole.is_floating_point():
            return None
        is_even = torch.stack([scalar_tensor(own, self.whole.device) == size for own in self.sizes]).all()
        share = self.whole.narrow(self.axis, index * size, size).clone()
        return torch.where(is_even, share, torch.full_like(share, float("nan"))).jax()


class SplitPiece(Padded):
    """A piece of a split. `place` is the split and the piece's index, until the piece has been through a branch."""

    place: Any = None

    def plain(self) -> torch.Tensor:
        if self.place is None:
            return super().plain()
        base: Any = type(self.data.clone())
        piece = _opaque_piece_type(base)(self.data.jax(), jax_environment())
        piece.place, piece.share = self.place, self.place[0].share(self.place[1])
        return piece


@functools.cache
def _opaque_piece_type(base: Any) -> Any:
    class OpaquePiece(base):
        @property
        def _elem(self) -> Any:
            """Give torchax the values only outside its environment, where it unwraps a model's results."""
            if under_jax() or self.share is None:
                raise Untraceable(_NO_SIZE)
            return self.share

        @_elem.setter
        def _elem(self, array: Any) -> None:
            if "place" in vars(self):
                raise Untraceable(_NO_SIZE)

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.cat, torch.concat) and args and set(kwargs or ()) <= {"dim"}:
                return _rejoined_pieces(args[0], [*args[1:], *(kwargs or {}).values(), 0][0])
            raise Untraceable(_NO_SIZE)

    return OpaquePiece


def _rejoined_pieces(pieces: Any, axis: int) -> torch.Tensor:
    places = [vars(piece).get("place", (None, None)) for piece in pieces]
    split = places[0][0]
    is_complete = split is not None and places == [(split, index) for index in range(len(split.sizes))]
    if not is_complete or axis % split.whole.dim() != split.axis:
        raise Untraceable(_NO_SIZE)
    return split.whole.clone()


def as_split_pieces(source: Any, axis: int, pieces: list[Any]) -> list[Any]:
    if not isinstance(source, torch.Tensor) or not all([isinstance(piece, Padded) for piece in pieces]):
        return pieces
    split = _Split(torchax_indexable(torchax_tensor(source)), axis, [piece.shape[axis] for piece in pieces])
    parts = [SplitPiece(piece.data, piece.counts, piece.origin) for piece in pieces]
    for index, part in enumerate(parts):
        part.place = (split, index)
    return parts
