"""Views that share their base's values. jax has none, and torchax makes most of them copies, with no error."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import outside_all_modes, pytrees
from rewriter.runtime.core.tracers import jax_environment
from rewriter.runtime.torchax.constants import torchax_tensor
from rewriter.runtime.torchax.operations import torchax_operation

_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real")
_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")


@dataclasses.dataclass(frozen=True)
class _JaxLink:
    """Where the elements of a view lie in `base`.

    `layout` is a meta tensor with the view's sizes and strides, on which torch itself shows what is a view of what.
    `table` maps its offsets to places in the flattened `base`. With no table they are those places.
    """

    base: Any
    layout: torch.Tensor
    table: Any = None
    is_detached: bool = False

    def places(self) -> Any:
        jnp = sys.modules["jax"].numpy
        with outside_all_modes():
            start, axes = self.layout.storage_offset(), list(zip(self.layout.shape, self.layout.stride(), strict=True))
        offsets = jnp.asarray(start)
        for size, stride in axes:
            offsets = offsets[..., None] + jnp.arange(size) * stride
        return offsets if self.table is None else self.table[offsets]

    def read(self) -> Any:
        values = self.base.jax().ravel()[self.places()]
        return sys.modules["jax"].lax.stop_gradient(values) if self.is_detached else values

    def write(self, values: Any) -> None:
        old = self.base.jax()
        new = old.ravel().at[self.places()].set(values.astype(old.dtype)).reshape(old.shape)
        if self.is_detached:  # Autograd does not see such a change.
            replace = sys.modules["jax"].custom_jvp(lambda old, new: new)
            replace.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
            new = replace(old, new)
        if hasattr(type(self.base), "source_jax"):
            self.base.update(new)
        else:
            self.base._elem = new


def _meta_like(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    with outside_all_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def _as_jax_view(link: _JaxLink) -> Any:
    kind = _jax_view_type(sys.modules["torchax"].tensor.Tensor)
    view = kind.__new__(kind, link.read(), link.base._env)
    vars(view).update(link=link, _env=link.base._env)
    return view


def _jax_links_from(view: Any, function: Callable[..., Any], args: Any, kwargs: Any, detaches: bool) -> Any:
    """Return the link, or the list of links, of the views of `view` that `function` gives, or `None`."""
    link = view.link
    args, kwargs = pytrees().tree_map_only(
        torch.Tensor, lambda t: link.layout if t is view else _meta_like(t.shape, t.dtype), (args, kwargs)
    )
    # A call that a meta tensor cannot take is left to torchax, which also reports any mistake in it.
    with outside_all_modes(), contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        result = function(*args, **kwargs)
        layouts = list(result) if isinstance(result, (tuple, list)) else [result]
        if layouts and all(_is_view_of(layout, link.layout) for layout in layouts):
            links = [_JaxLink(link.base, layout, link.table, link.is_detached or detaches) for layout in layouts]
            return links if isinstance(result, (tuple, list)) else links[0]
    return None


def _is_view_of(result: Any, layout: torch.Tensor) -> bool:
    if not isinstance(result, torch.Tensor) or result.dtype != layout.dtype or result.is_conj():
        return False
    return result.untyped_storage() is layout.untyped_storage()


def _jax_follow(view: Any, name: str, function: Any, fallback: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    found = _jax_links_from(view, function, args, kwargs, name in ("detach", "data"))
    if found is None:
        return fallback()
    return tuple(map(_as_jax_view, found)) if isinstance(found, list) else _as_jax_view(found)


@functools.cache
def _jax_view_type(base: Any) -> Any:
    class JaxView(base):
        """torchax reads a tensor's values from `_elem`, and changes a tensor in place by assigning that."""

        _elem = property(lambda self: self.link.read(), lambda self, values: self.link.write(values))
        shape = property(lambda self: self.link.layout.shape)

        def __getattribute__(self, name: str) -> Any:
            inherited = functools.partial(super().__getattribute__, name)
            if name in _VIEW_ATTRIBUTES:
                return _jax_follow(self, name, lambda tensor: getattr(tensor, name), inherited, self)
            if name.startswith("_") or not callable(getattr(torch.Tensor, name, None)):
                return inherited()
            return functools.partial(self._run, name, torchax_operation(inherited()))

        def _run(self, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
            if name in _RESHAPING_IN_PLACE:
                self.link = getattr(self, name[:-1])(*args, **kwargs).link
                return self
            fallback = functools.partial(method, *args, **kwargs)
            if name.endswith("_"):
                return fallback()
            return _jax_follow(self, name, getattr(torch.Tensor, name), fallback, self, *args, **kwargs)

        def __getitem__(self, key: Any) -> Any:
            fallback = functools.partial(super().__getitem__, key)
            tensors = [leaf for leaf in pytrees().tree_leaves(key) if isinstance(leaf, torch.Tensor)]
            parts = key if isinstance(key, tuple) else (key,)
            if any(isinstance(p, list) for p in parts) or any(t.dim() or t.dtype == torch.bool for t in tensors):
                return fallback()
            if not tensors:
                return _jax_follow(self, "", torch.Tensor.__getitem__, fallback, self, key)
            places = self.link.places()[self._env.t2j_iso(key)]
            layout = _meta_like(places.shape, self.dtype)
            return _as_jax_view(dataclasses.replace(self.link, layout=layout, table=places.ravel()))

    return JaxView


def torchax_share_views(base: Any) -> Any:
    """Return `base`, a tensor or a function. Under torchax, wrap it so that the views it gives share their values."""
    if jax_environment() is None:
        return base
    if not isinstance(base, torch.Tensor):
        return functools.partial(_jax_view_by, base) if callable(base) else base
    if torchax_tensor(base) is not base or "link" in vars(base):
        return base
    return _as_jax_view(_JaxLink(base, _meta_like(base.shape, base.dtype)))


def _jax_view_by(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    fallback = functools.partial(function, *args, **kwargs)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if not tensors or torchax_tensor(tensors[0]) is not tensors[0]:
        return fallback()
    view = torchax_share_views(tensors[0])
    args = tuple(view if arg is tensors[0] else arg for arg in args)
    return _jax_follow(view, function.__name__, function, fallback, *args, **kwargs)
