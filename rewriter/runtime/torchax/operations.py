"""Operations that torchax lacks or gets wrong, in terms of ones that it has. They run under jax only."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from rewriter.runtime.core.internals import is_nonstrict_export, outside_all_modes
from rewriter.runtime.core.tracers import jax_environment
from rewriter.runtime.core.vmaps import BroadcastVmap
from rewriter.runtime.torchax.constants import JaxConstants, torchax_tensor
from rewriter.runtime.torchax.ties import jax_top_places


def _jax_fill_diagonal(original: Any, tensor: Any, fill_value: Any, wrap: bool = False) -> Any:
    if not hasattr(type(tensor), "jax"):
        return original(fill_value, wrap=wrap)
    filled = sys.modules["jax"].numpy.fill_diagonal(tensor.jax(), fill_value, wrap, inplace=False)
    return tensor.copy_(jax_environment().j2t_iso(filled))


def _jax_grouped_mm(
    original: Any, rows: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if offs is None or bias is not None or (rows.dim(), weights.dim()) != (2, 3):
        return original(rows, weights, offs=offs, bias=bias, out_dtype=out_dtype)
    jax = sys.modules["jax"]
    sizes = jax.numpy.diff(torchax_tensor(offs).jax(), prepend=0).astype("int32")
    product = jax_environment().j2t_iso(
        jax.lax.ragged_dot(torchax_tensor(rows).jax(), torchax_tensor(weights).jax(), sizes)
    )
    return product.to(out_dtype or rows.dtype)


def _jax_searchsorted(
    original: Any,
    sorted_sequence: Any,
    input: Any,
    *,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Any:
    """Compute `torch.searchsorted`, but ignore `out_int32`: jax picks the width of integers."""
    jax = sys.modules["jax"]
    ordered = torchax_tensor(sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)).jax()
    values = torchax_tensor(input).jax() if isinstance(input, torch.Tensor) else input

    def search(row: Any, wanted: Any) -> Any:
        return jax.numpy.searchsorted(row, wanted, side=side or ("right" if right else "left"))

    for _ in range(ordered.ndim - 1):  # type: ignore[assignment]
        search = jax.vmap(search)
    return jax_environment().j2t_iso(search(ordered, values))


def _jax_attention(
    original: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Give zeros for a fully masked query, as torch does. It first attends to all keys, to keep gradients finite."""
    if attn_mask is None:
        return original(query, key, value, None, *args, **kwargs)
    mask = torchax_tensor(attn_mask)
    is_flag = mask.dtype == torch.bool
    blind = (mask if is_flag else mask != float("-inf")).any(-1, keepdim=True).logical_not()
    mask = mask | blind if is_flag else mask.masked_fill(blind, 0.0)
    return original(query, key, value, mask, *args, **kwargs).masked_fill(blind, 0.0)


def _jax_take_along_dim(original: Any, input: Any, indices: Any, dim: int | None = None) -> Any:
    taken = sys.modules["jax"].numpy.take_along_axis(torchax_tensor(input).jax(), torchax_tensor(indices).jax(), dim)
    return jax_environment().j2t_iso(taken)


def _jax_topk(original: Any, input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if input.dim() == 0 or input.numel() == 0 or not 0 < k <= input.shape[dim]:
        return original(input, k, dim, largest, sorted)
    jnp, scores = sys.modules["jax"].numpy, torchax_tensor(input).jax()
    places = jnp.moveaxis(jax_top_places(jnp.moveaxis(scores, dim, -1), k, largest, sorted), -1, dim)
    return torch.return_types.topk(jax_environment().j2t_iso((jnp.take_along_axis(scores, places, dim), places)))


def _jax_type_as(original: Any, tensor: Any, other: Any) -> Any:
    return tensor.to(other.dtype)


def _jax_new_tensor(original: Any, like: Any, data: Any, *, dtype: Any = None, **_: Any) -> Any:
    tensor = data.detach() if isinstance(data, torch.Tensor) else torch.tensor(data, dtype=dtype or like.dtype)
    return torchax_tensor(tensor).to(dtype or like.dtype)


def _jax_interpolate(
    original: Any,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """Resample axis by axis with a matrix, which torch itself computes by resampling an identity."""
    if input.dim() != 4:
        return original(input, size, scale_factor, mode, *rest, **kwargs)
    for axis in (2, 3):
        wanted = [value[axis - 2] if isinstance(value, (tuple, list)) else value for value in (size, scale_factor)]
        count = input.shape[axis]
        with outside_all_modes():
            identity = torch.eye(count).reshape(1, count, 1, count)
            matrix = original(
                identity, *[None if n is None else (type(n)(1), n) for n in wanted], mode, *rest, **kwargs
            )
        input = (input.movedim(axis, -1) @ torchax_tensor(matrix[0, :, 0]).to(input.dtype)).movedim(-1, axis)
    return input


def _jax_vmap(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*arguments: Any, **keywords: Any) -> Any:
        with JaxConstants():
            return function(*arguments, **keywords)

    return original(run, *args, **kwargs)


_JAX_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "fill_diagonal_": _jax_fill_diagonal,
    "grouped_mm": _jax_grouped_mm,
    "interpolate": _jax_interpolate,
    "new_tensor": _jax_new_tensor,
    "scaled_dot_product_attention": _jax_attention,
    "searchsorted": _jax_searchsorted,
    "take_along_dim": _jax_take_along_dim,
    "topk": _jax_topk,
    "type_as": _jax_type_as,
    "vmap": _jax_vmap,
}


def torchax_operation(function: Any) -> Any:
    """Return `function`, a torch function or tensor method, or under torchax an equivalent that it can run.

    Under export, `torch.vmap` is replaced with an equivalent that can be saved.
    """
    if jax_environment() is None:
        return BroadcastVmap if is_nonstrict_export() and function is torch.vmap else function
    if not isinstance(function, (types.FunctionType, types.BuiltinFunctionType, types.MethodType)):
        return function
    replacement, owner = _JAX_REPLACEMENTS.get(function.__name__.lstrip("_")), getattr(function, "__self__", None)
    if replacement is None or not (owner is None or isinstance(owner, (torch.Tensor, type, types.ModuleType))):
        return function  # The analysis took something else for a tensor.
    leading = [owner] if isinstance(owner, torch.Tensor) else []
    return functools.wraps(function)(lambda *args, **kwargs: replacement(function, *leading, *args, **kwargs))
