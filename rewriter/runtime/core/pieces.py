"""Pieces of a tensor whose number an export leaves free, for as long as they are only concatenated again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewriter.runtime.core.internals import pytrees, register_as_builtin


class LazyPieces(Sequence):
    """A tuple that is built on first use, which fixes its length. `torch.cat` on dimension 0 calls `joined()`."""

    builtin: Any = tuple

    def __new__(cls, first: Any, split: Any = None) -> Any:
        """Build a plain list or tuple for `type(old)(items)`, which code that maps over one calls."""
        return cls.builtin(first) if split is None else super().__new__(cls)

    def __init__(self, joined: Callable[[], torch.Tensor], split: Callable[[], Any]) -> None:
        self.joined, self.pieces = joined, functools.cache(split)
        register_as_builtin(type(self), self.builtin, lambda own: own.pieces())

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.builtin

    def __len__(self) -> int:
        return len(self.pieces())

    def __getitem__(self, key: Any) -> Any:
        return self.pieces()[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.builtin, name):
            raise AttributeError(name)
        return getattr(self.pieces(), name)

    def __add__(self, other: Any) -> Any:
        return self.pieces() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.pieces()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.cat, torch.concat) and args and [*args[1:], *kwargs.values()] in ([], [0]):
            if not args[0].pieces.cache_info().currsize:  # Else a list may have been changed.
                return args[0].joined()
        args, kwargs = pytrees().tree_map(lambda leaf: leaf, (args, kwargs))
        return function(*args, **kwargs)


class LazyRows(LazyPieces):
    builtin = list

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pieces()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.pieces()[key]


def _has_dynamic_length(value: Any) -> bool:
    if torch.compiler.is_dynamo_compiling() or not isinstance(value, torch.Tensor):
        return False
    return value.dim() > 0 and isinstance(value.shape[0], torch.SymInt)


def lazy_list(tensor: Any) -> Any:
    """Return `list(tensor)`. Under export its length stays dynamic for as long as the list is only concatenated."""
    if not _has_dynamic_length(tensor) or tensor.dim() < 2:
        return list(tensor)
    return LazyRows(lambda: tensor.flatten(0, 1).clone(), lambda: list(tensor))


def lazy_split(tensor: torch.Tensor, lengths: torch.Tensor) -> Any:
    """Return `torch.split(tensor, lengths.tolist())`. Under export their number stays dynamic if only concatenated."""
    if not _has_dynamic_length(lengths):
        return torch.split(tensor, lengths.tolist())
    lengths = lengths.clone()
    fits = (lengths.sum() == tensor.shape[0]) & (lengths >= 0).all()
    torch._assert_async(fits, "the lengths of the pieces do not add up to that of the tensor")
    return LazyPieces(tensor.clone, lambda: torch.split(tensor, lengths.tolist()))
