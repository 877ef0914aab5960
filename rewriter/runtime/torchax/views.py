"""Writes through views. jax has no views, and torchax lets most such writes change a copy, with no error."""

from __future__ import annotations

import sys
from typing import Any

import torch

from rewriter.runtime.core.tracers import jax_environment
from rewriter.runtime.torchax.constants import placed, solid
from rewriter.runtime.torchax.operations import portable


class _JaxView:
    """`places` holds, for each element of the view, its place in the flattened `base`."""

    def __init__(self, base: torch.Tensor, places: torch.Tensor) -> None:
        self.base = base
        self.places = places

    def _change(self, change: Any) -> None:
        environment, whole, places = jax_environment(), solid(self.base).jax(), self.places.jax()
        piece = environment.j2t_iso(whole.ravel()[places])
        change(piece)
        self.base.copy_(environment.j2t_iso(whole.ravel().at[places].set(piece.jax()).reshape(whole.shape)))

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        is_copy = any(isinstance(part, list) or isinstance(part, torch.Tensor) and part.dim() > 0 for part in parts)
        return _JaxView(self.base.clone() if is_copy else self.base, solid(self.places[key]))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._change(lambda piece: piece.__setitem__(key, value))

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_"):
            return lambda *args, **kwargs: self._change(lambda piece: portable(getattr(piece, name))(*args, **kwargs))
        return lambda *args, **kwargs: _JaxView(self.base, solid(getattr(self.places, name)(*args, **kwargs)))


def through(base: Any) -> Any:
    """`base`, in a statement that takes a view of it and changes that view in place."""
    if jax_environment() is None or not isinstance(base, torch.Tensor) or placed(base) is not base:
        return base
    return _JaxView(base, jax_environment().j2t_iso(sys.modules["jax"].numpy.arange(base.numel()).reshape(base.shape)))
